from adaptdiv_spark.evaluation.setting_search import SettingScorer  # noqa: F401
