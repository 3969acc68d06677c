import os
from pathlib import Path

import torch

# Apart from the user's own cache, but the same in every run, so that kernels compile once.
os.environ.setdefault("TRANSOM_CACHE", str(Path(__file__).parent.parent / ".transom_cache"))
torch.set_num_threads(1)  # tiny models gain nothing from more, and idle threads spin
