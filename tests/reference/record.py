"""Records transformers' logits for the synthetic checkpoints. It needs torch and transformers.

Run `python tests/reference/record.py` after changing `checkpoints.RECORDED` or the weights.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import checkpoints  # noqa: E402

recorded = {}
for name, config in checkpoints.RECORDED.items():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        checkpoints.write(Path(folder), config)
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        logits = model(torch.tensor([checkpoints.IDS])).logits[0, checkpoints.ROWS]
        recorded[name] = logits.numpy().astype(np.float16)
np.savez_compressed(HERE / "logits.npz", **recorded)
