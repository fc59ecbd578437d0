"""Ray Train's Transformers integration, in balanced order: a tiny BERT reads digits as 64 tokens."""

import math
import tempfile

from local_ray import local_ray

# isort: split
import digits
import numpy as np
import ray.train
from ray.train.huggingface.transformers import prepare_trainer
from ray.train.torch import TorchTrainer
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from ray_grab import GraBDataConfig

WORKERS, BATCH_SIZE, ACCUMULATED, EPOCHS = 2, 32, 2, 3


def tokenize(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"input_ids": (batch["x"] * 16).astype(np.int64) + 1, "labels": batch["y"]}


def train_loop(config: dict) -> dict[str, float]:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=18, num_labels=10, **sizes))
    shard = ray.train.get_dataset_shard("train")
    shard.watch(model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=EPOCHS * math.ceil(config["rows"] / (WORKERS * BATCH_SIZE * ACCUMULATED)),
            gradient_accumulation_steps=ACCUMULATED,
            learning_rate=1e-3,
            use_cpu=ray.train.torch.get_device().type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        batches = shard.iter_torch_batches(batch_size=BATCH_SIZE)
        prepare_trainer(Trainer(model, arguments, train_dataset=batches)).train()
    return {"epochs": shard.epoch, **shard.metrics()}


def main() -> dict[str, float]:
    dataset = digits.dataset().map_batches(tokenize).materialize()
    trainer = TorchTrainer(
        train_loop,
        train_loop_config={"rows": dataset.count()},
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        datasets={"train": dataset},
        dataset_config=GraBDataConfig(),
    )
    return trainer.fit().return_value


if __name__ == "__main__":
    with local_ray():
        print(main())
