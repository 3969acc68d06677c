"""Training and fine-tuning: `train(read_settings("config.toml", data="corpus.txt", out="run"))`."""

from transom.training.loop import train
from transom.training.settings import TrainingSettings, read_settings

__all__ = ["TrainingSettings", "read_settings", "train"]
