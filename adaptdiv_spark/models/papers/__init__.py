"""The models of the PANDOR study, which the default does not use."""
