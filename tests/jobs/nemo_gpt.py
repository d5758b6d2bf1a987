"""Four steps of a small GPT in NeMo's trainer, with the three replacements."""

import gc
import json
from pathlib import Path

import torch
from lightning.pytorch import Callback
from megatron.core.optimizer import OptimizerConfig
from memgauge.compat import nemo as ours
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer

LENGTH = 64
found = {"metrics": [], "automatic": []}


class Monitor(ours.MemoryMonitor):
    def _log(self, module, metrics):
        found["metrics"].append(len(metrics))
        super()._log(module, metrics)


class Witness(Callback):
    def on_train_batch_start(self, *_):
        found["automatic"].append(gc.isenabled())


class MaskedData(llm.MockDataModule):
    """Without Transformer Engine, the model needs a mask that NeMo's mock data leaves out."""

    def setup(self, stage=""):
        super().setup(stage)
        self._train_ds.create_attention_mask = True
        self._train_ds.attention_mask = torch.ones(1, LENGTH, LENGTH, dtype=torch.bool).triu(1)


# These kernels come from Apex and Transformer Engine.
fusions = [
    "gradient_accumulation",
    "masked_softmax",
    "apply_rope",
    "bias_dropout",
    "cross_entropy_loss",
]
config = llm.GPTConfig(
    num_layers=2,
    hidden_size=128,
    num_attention_heads=2,
    seq_length=LENGTH,
    persist_layer_norm=False,
    **{f"{name}_fusion": False for name in fusions},
)
tokenizer = NullTokenizer(255)
optimizer = nl.MegatronOptimizerModule(OptimizerConfig(lr=1e-3, bf16=True, clip_grad=0))
trainer = nl.Trainer(
    devices=1,
    max_steps=4,
    limit_val_batches=0,
    enable_checkpointing=False,
    strategy=nl.MegatronStrategy(ckpt_async_save=False),
    plugins=nl.MegatronMixedPrecision("bf16-mixed"),
    callbacks=[
        Monitor(dist_aggregate_batch_interval=2),
        ours.MemoryProfileCallback("mem"),
        ours.GarbageCollectionCallback(2, 2),
        Witness(),
    ],
)
data = MaskedData(LENGTH, tokenizer, micro_batch_size=1, global_batch_size=4, num_workers=0)
trainer.fit(llm.GPTModel(config, optimizer, tokenizer), data)
print("\nTOLD", json.dumps({**found, "after": gc.isenabled()}))
# NeMo patches the class of each argument, after which no `Path` can be made in this process.
nl.Trainer(default_root_dir=Path("logs"))
