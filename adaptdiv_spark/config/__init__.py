"""The TOML config as typed, validated sections."""

from adaptdiv_spark.config.loading import load_config
from adaptdiv_spark.config.schema import Config

__all__ = ["Config", "load_config"]
