"""The engine for scale. It makes only calls that Spark has from 3.5 on, classic and Connect."""
