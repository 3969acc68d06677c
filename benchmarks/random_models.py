"""Write Mixtral-2 and Mistral-2: two full-width layers of Mixtral 8x7B and of Mistral 7B, with random weights.

python benchmarks/random_models.py FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, MistralConfig, MixtralConfig

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
shared = {"num_hidden_layers": 2, "vocab_size": len(tokenizer), "max_position_embeddings": 32768}
for name, config in {"mixtral-2": MixtralConfig(**shared), "mistral-2": MistralConfig(**shared)}.items():
    torch.manual_seed(0)
    folder = Path(sys.argv[1]) / name
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
