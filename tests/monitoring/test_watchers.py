"""Early stopping and checkpoints can follow a monitor's numbers, and several optimisers keep its pace."""

import lightning.pytorch as lightning
import pytest
import torch
from sequence_models import sentences, text_model
from trainings import DATA, OPTIONS, network

from tunnelprobe import metrics
from tunnelprobe.callbacks.lightning import MonitorCallback

pytestmark = pytest.mark.filterwarnings("ignore")

SCORE = "tunnelprobe/other/last_score"
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "accelerator": "cpu"}


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = network()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.encoder(batch[0] / 255), batch[1])

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class TwoOptimisers(Learner):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.01) for part in (self.encoder[:2], self.encoder[2:])]


def batches():
    return torch.utils.data.DataLoader(DATA["own"], 20)


def test_two_optimisers_are_probed_as_soon_as_each_multiple_is_passed(tmp_path):
    monitor = MonitorCallback(DATA, tmp_path, module="encoder", every=3, **OPTIONS)
    trainer = lightning.Trainer(max_epochs=2, callbacks=[monitor], enable_checkpointing=False, **QUIET)
    trainer.fit(TwoOptimisers(), batches())
    assert metrics(tmp_path / "probes.parquet")["step"].to_list() == [0, 4, 6, 10, 12]


@pytest.mark.parametrize(("every", "interval", "checked"), [(None, 1.0, [3, 6]), (100, 2, [2, 5])])
def test_lightning_stops_and_saves_by_the_numbers_of_the_moment(tmp_path, every, interval, checked):
    stopping = lightning.callbacks.EarlyStopping(SCORE, mode="max", patience=1, min_delta=1)
    saving = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", monitor=SCORE, mode="max", save_top_k=9)
    monitor = MonitorCallback(DATA, tmp_path / "out", module="encoder", every=every, **OPTIONS)
    trainer = lightning.Trainer(
        max_epochs=9, val_check_interval=interval, callbacks=[stopping, saving, monitor], **QUIET
    )
    trainer.fit(Learner(), batches(), batches())
    assert trainer.global_step == checked[-1]
    scores = dict(metrics(tmp_path / "out/probes.parquet")["step", "last_score"].rows())
    saved = {path: float(score) for path, score in saving.best_k_models.items()}
    assert saved == pytest.approx({str(tmp_path / f"step={step}.ckpt"): scores[step] for step in checked})


def test_a_fresh_lightning_run_sets_the_last_one_aside(tmp_path):
    for epochs in (2, 1):
        monitor = MonitorCallback(DATA, tmp_path, module="encoder", **OPTIONS)
        trainer = lightning.Trainer(
            max_epochs=epochs, callbacks=[monitor], enable_checkpointing=False, **QUIET
        )
        trainer.fit(Learner(), batches())
    assert metrics(tmp_path / "probes.parquet")["step"].to_list() == [0, 3]
    assert metrics(next(tmp_path.glob("set-aside/*")))["step"].to_list() == [0, 3, 6]


def test_transformers_stops_by_the_numbers_of_the_moment(tmp_path):
    import transformers

    from tunnelprobe.callbacks.transformers import MonitorCallback

    rows = sentences(48)
    model, tokenizer = text_model(auto=transformers.AutoModelForSequenceClassification, num_labels=2)
    examples = [dict(tokenizer(text)) | {"label": "ab".index(label)} for text, label in rows]
    arguments = transformers.TrainingArguments(
        tmp_path / "run", num_train_epochs=9, per_device_train_batch_size=16, eval_strategy="epoch",
        metric_for_best_model="tunnelprobe/d/last_score", use_cpu=True, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples, eval_dataset=examples, processing_class=tokenizer
    )
    trainer.add_callback(transformers.EarlyStoppingCallback(1, early_stopping_threshold=100))
    trainer.add_callback(
        MonitorCallback(trainer, {"d": rows}, tmp_path / "out", every=100, tokenizer=tokenizer, l2=[0.1])
    )
    trainer.train()
    found = metrics(tmp_path / "out/probes.parquet")
    assert found["step"].to_list() == [0, 3, 6]
    assert trainer.state.best_metric == found["last_score"][1:].max()
