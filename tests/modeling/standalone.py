"""Run by test_checkpoints.py in a process without hf_timestamp: load, predict, train, save and load again."""

import sys

for name in ("hf_timestamp", "datasets", "pandas", "pyarrow", "accelerate", "scipy", "sklearn", "peft"):
    sys.modules[name] = None  # makes an import fail, and find_spec say that it is not installed

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoProcessor  # noqa: E402

checkpoint, output = sys.argv[1:]


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules")
    inputs = processor(text=["The state", "of"], timestamps=["2003-12-08", None], sources="ann", return_tensors="pt")
    return model, processor, inputs


model, processor, inputs = load(checkpoint)
results = {"loaded": model(**inputs).logits, "generated": model.generate(**inputs, max_new_tokens=3, do_sample=False)}
optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-2)
model(**inputs, labels=inputs["input_ids"]).loss.backward()
optimizer.step()
results["trained"] = model.eval()(**inputs).logits
model.save_pretrained(output)
processor.save_pretrained(output)
model, _, inputs = load(output)
torch.save(results | {"reloaded": model(**inputs).logits}, f"{output}/results.pt")
