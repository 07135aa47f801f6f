"""Lightning and transformers' Trainer train as they would alone, and their own loggers get the numbers."""

import polars as pl
import pytest
import torch
from sequence_models import sentences, text_model
from trainings import DATA, OPTIONS, assert_equal_states, network

from tunnelprobe import InputError, metrics

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("package", "every", "steps"), [("lightning", None, [0, 3, 6]), ("pytorch_lightning", 4, [0, 4, 6])]
)
def test_lightning(package, every, steps, tmp_path):
    from tunnelprobe.callbacks.lightning import MonitorCallback

    lightning = pytest.importorskip("lightning.pytorch" if package == "lightning" else package)

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = network()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.encoder(batch[0] / 255), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def trained(name, *callbacks, epochs=2, start=None):
        model, logger = Learner(), lightning.loggers.CSVLogger(tmp_path, name, 0)
        quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", logger=logger, callbacks=list(callbacks), **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(DATA["own"], 20, shuffle=True), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / f"{name}.ckpt")
        return model.state_dict()

    callback = MonitorCallback(DATA, tmp_path / "out", module="encoder", every=every, **OPTIONS)
    assert_equal_states(trained("plain"), trained("watched", callback))
    logged, kept = (
        pl.read_csv(tmp_path / "watched/version_0/metrics.csv"),
        metrics(tmp_path / "out/probes.parquet"),
    )
    assert logged["step"].to_list() == kept["step"].to_list() == steps
    assert logged["tunnelprobe/other/retained"].to_list() == pytest.approx(kept["retained"].to_list())
    callback = MonitorCallback(DATA, tmp_path / "out", module="encoder", every=every, **OPTIONS)
    trained("resumed", callback, epochs=3, start=tmp_path / "watched.ckpt")
    later = [9] if every is None else [8, 9]  # and not 6 again
    assert pl.read_csv(tmp_path / "resumed/version_0/metrics.csv")["step"].to_list() == later
    assert metrics(tmp_path / "out/probes.parquet")["step"].to_list() == steps + later
    with pytest.raises(InputError, match="Did you mean encoder"):
        trained("wrong", MonitorCallback(DATA, tmp_path / "o", module="encodr"))


def test_transformers(tmp_path):
    import transformers

    from tunnelprobe.callbacks.transformers import MonitorCallback

    rows = sentences(48)
    classes = sorted({label for _, label in rows})

    def trained(watched):
        auto = transformers.AutoModelForSequenceClassification
        model, tokenizer = text_model(auto=auto, num_labels=len(classes))
        examples = [dict(tokenizer(text)) | {"label": classes.index(label)} for text, label in rows]
        arguments = transformers.TrainingArguments(
            tmp_path / "run", num_train_epochs=2, per_device_train_batch_size=16, logging_steps=3,
            use_cpu=True, save_strategy="no", disable_tqdm=True, learning_rate=0.01,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
        if watched:
            callback = MonitorCallback(
                trainer, {"d": rows}, tmp_path / "out", every=3, tokenizer=tokenizer, l2=[0.1]
            )
            trainer.add_callback(callback)
        trainer.train()
        return model.state_dict(), pl.DataFrame(trainer.state.log_history)

    (plain, usual), (state, logged) = trained(False), trained(True)
    assert_equal_states(plain, state)
    assert logged["loss"].drop_nulls().to_list() == usual["loss"].drop_nulls().to_list() != []
    kept, name = metrics(tmp_path / "out/probes.parquet"), "tunnelprobe/d/chosen_score"
    assert logged.drop_nulls(name)["step", name].rows() == kept["step", "chosen_score"].rows()
    assert kept["step"].to_list() == [0, 3, 6]


def test_the_step_at_which_transformers_stops_early_is_probed(tmp_path):
    import transformers

    from tunnelprobe.callbacks.transformers import MonitorCallback

    rows, auto = sentences(48), transformers.AutoModelForSequenceClassification
    model, tokenizer = text_model(auto=auto, num_labels=2)
    examples = [dict(tokenizer(text)) | {"label": "ab".index(label)} for text, label in rows]
    arguments = transformers.TrainingArguments(
        tmp_path / "run", num_train_epochs=9, per_device_train_batch_size=16, eval_strategy="epoch",
        metric_for_best_model="loss", use_cpu=True, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples, eval_dataset=examples, processing_class=tokenizer
    )
    trainer.add_callback(
        MonitorCallback(trainer, {"d": rows}, tmp_path / "out", every=100, tokenizer=tokenizer, l2=[0.1])
    )
    trainer.add_callback(transformers.EarlyStoppingCallback(1, early_stopping_threshold=100))
    trainer.train()
    assert trainer.state.global_step == 6
    assert metrics(tmp_path / "out/probes.parquet")["step"].to_list() == [0, 6]
