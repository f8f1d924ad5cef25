"""Fine-tune pretrained DistilBERT with LoRA over 100 clients. It needs the extra `lora`, and downloads 270 MB.

The task is to tell which package of Python's standard library the first line of a docstring comes from.
"""

import ast
import sysconfig
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import vmfl

BASE = "distilbert/distilbert-base-uncased"
PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "unittest"]


def first_lines(package):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)) and ast.get_docstring(node):
                yield ast.get_docstring(node).splitlines()[0]


def pretrained():
    return AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=len(PACKAGES))


def with_lora():
    lora = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, lora_dropout=0.1, target_modules=["q_lin", "v_lin"])
    return get_peft_model(pretrained(), lora)


if __name__ == "__main__":
    package_of = {line: package for package in PACKAGES for line in first_lines(package)}  # each line once
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    inputs = tokenizer(list(package_of), truncation=True, max_length=20)  # vmfl pads them
    result = vmfl.train(
        {
            "clients": 100,
            "per_round": 10,
            "rounds": 20,
            "partition": {"name": "dirichlet", "alpha": 1},
            "local": {"optimizer": "adamw", "lr": 0.002, "batch_size": 4},
            "eval": {"every": 5},
            "tasks": {"docstrings": {"data": (inputs, list(package_of.values())), "model": with_lora}},
        }
    )

    model = PeftModel.from_pretrained(pretrained(), result.folder / "models" / "docstrings")
    line = "Cancel the task and wait for the event loop to stop."
    best = model(**tokenizer(line, return_tensors="pt")).logits.argmax()
    print(line, "->", result.summary["tasks"]["docstrings"]["classes"][best])
