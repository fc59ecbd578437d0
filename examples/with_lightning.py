"""Ray Train's Lightning integration, in balanced order."""

from local_ray import local_ray

# isort: split
import digits
import lightning
import ray.train
import torch
from models import mlp
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer
from ray.train.torch import TorchTrainer

from ray_grab import GraBDataConfig


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(64, 64, 10)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch["x"] - 0.3), batch["y"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.002)


def train_loop() -> dict[str, float]:
    model = Classifier()
    shard = ray.train.get_dataset_shard("train")
    shard.watch(model)
    trainer = lightning.Trainer(
        max_epochs=5,
        devices="auto",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    prepare_trainer(trainer).fit(model, train_dataloaders=shard.iter_torch_batches(batch_size=32))
    return {"epochs": shard.epoch, **shard.metrics()}


def main() -> dict[str, float]:
    trainer = TorchTrainer(
        train_loop,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        datasets={"train": digits.dataset()},
        dataset_config=GraBDataConfig(),
    )
    return trainer.fit().return_value


if __name__ == "__main__":
    with local_ray():
        print(main())
