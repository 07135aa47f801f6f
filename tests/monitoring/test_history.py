"""A monitor's table holds one run: a resumed run continues it, and another sets it aside, whole."""

import json
import resource
from contextlib import contextmanager

import polars as pl
import pytest
import torch
from sequence_models import sentences, text_model
from trainings import DATA, OPTIONS, assert_equal_states, network, train

import tunnelprobe
from tunnelprobe import InputError, Monitor, TunnelprobeWarning

pytestmark = pytest.mark.filterwarnings("error:.*another run")


def table(folder):
    return pl.read_parquet(folder / "probes.parquet")


def steps_of(rows):
    return rows["step"].unique(maintain_order=True).to_list()


def set_aside(folder):
    return [pl.read_parquet(file) for file in sorted(folder.glob("set-aside/*"))]


def run(folder, *steps, seed=0, pace=1, **options):
    """Probe a training at these steps. Runs of one seed start alike, and part ways if their pace differs."""
    model = network(seed)
    monitor = Monitor(model, DATA, folder, **OPTIONS | options)
    for step in steps:
        model.load_state_dict(train(network(seed), steps=step * pace))
        monitor.probe(step)
    return steps_of(table(folder))


@pytest.mark.parametrize(
    ("again", "expected"), [((6, 8), [2, 4, 6, 8]), ((4, 6), [2, 4, 6]), ((2,), [2, 4]), ((60,), [2, 4, 60])]
)
def test_a_resumed_run_continues_its_table(tmp_path, again, expected):
    run(tmp_path, 2, 4)
    assert run(tmp_path, *again) == expected
    assert set_aside(tmp_path) == []


def test_an_older_table_whose_variable_is_called_head_is_continued(tmp_path):
    run(tmp_path, 2, variables={"head": "mlp"})
    older = table(tmp_path).drop("part", "head").rename({"head_variable": "head"})
    older.write_parquet(tmp_path / "probes.parquet")
    assert run(tmp_path, 4, variables={"head": "mlp"}) == [2, 4]
    assert table(tmp_path)["head", "head_variable"].unique().rows() == [(None, "mlp")]


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ((1, 3), {"seed": 1}),
        ((3, 5), {"seed": 1}),
        ((4, 5), {"seed": 1}),
        ((7, 8), {"seed": 1}),
        ((0, 3), {"pace": 2}),
        ((0, 7), {"pace": 2}),
        ((7, 8), {"pace": 2, "resume": False}),
    ],
)
def test_a_second_run_sets_the_first_aside_whole(tmp_path, steps, options):
    run(tmp_path, 0, 2, 4)
    first = table(tmp_path)
    with pytest.warns(TunnelprobeWarning, match="another run"):
        assert run(tmp_path, *steps, **options) == list(steps)
    (kept,) = set_aside(tmp_path)
    assert kept.equals(first)
    assert tunnelprobe.metrics(kept)["gain_low"].count() == 3


@pytest.mark.parametrize(("again", "expected"), [((3, 5), [0, 2, 3, 5]), ((4,), [0, 2, 4])])
def test_a_run_that_goes_back_to_a_checkpoint_keeps_only_the_steps_before_it(tmp_path, again, expected):
    run(tmp_path, 0, 2, 4, 6)
    with pytest.warns(TunnelprobeWarning, match="gone back on: 4, 6"):
        assert run(tmp_path, *again, pace=2) == expected
    assert [steps_of(kept) for kept in set_aside(tmp_path)] == [[0, 2, 4, 6]]


def test_resume_overrules_the_weights_and_one_monitor_may_probe_in_any_order(tmp_path):
    assert run(tmp_path, 4, 0, 2) == [0, 2, 4]
    assert run(tmp_path, 5, seed=1, resume=True) == [0, 2, 4, 5]


def test_two_live_runs_never_share_the_table(tmp_path):
    first, second = (Monitor(network(seed), DATA, tmp_path, **OPTIONS) for seed in (0, 1))
    first.probe(1)
    for step, monitor in enumerate([second, first, second], start=2):
        with pytest.warns(TunnelprobeWarning, match="another run"):
            monitor.probe(step)
        assert steps_of(table(tmp_path)) == [step]


def test_other_settings_are_refused_unless_overwritten(tmp_path):
    run(tmp_path, 0, 1)
    for changed, message in [
        ({"pool": "max"}, "pooling"),
        ({"per_class": 5}, "data"),
        ({"l2": [1]}, "settings was"),
        ({"shots": 3}, "shots was not set and is now 3"),
        ({"solver": "logistic,ridge"}, "had 6 probes and now has 12"),
    ]:
        with pytest.raises(InputError, match=f"other settings.*{message}"):
            run(tmp_path, 2, **changed)
    assert run(tmp_path, 2, pool="max", overwrite=True) == [2]
    assert [steps_of(kept) for kept in set_aside(tmp_path)] == [[0, 1]]


def test_steps_whose_texts_an_earlier_release_misread_are_not_continued(tmp_path):
    model, tokenizer = text_model()
    start = tokenizer.convert_ids_to_tokens(tokenizer("a")["input_ids"])[0]
    data = {"d": [(f"{start} {text}", label) for text, label in sentences(60)]}
    for step in (0, 1):
        Monitor(model, data, tmp_path, tokenizer=tokenizer, l2=[0.1]).probe(step)
    record = json.loads((tmp_path / "monitor.json").read_text())
    del record["settings"]["reading of the inputs"]
    (tmp_path / "monitor.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="is now corrected"):
        Monitor(model, data, tmp_path, tokenizer=tokenizer, l2=[0.1])


def test_each_part_of_a_transformer_has_its_own_curve_at_each_step(tmp_path):
    model, tokenizer = text_model()
    monitor = Monitor(
        model, {"d": sentences(60)}, tmp_path, tokenizer=tokenizer, layers="auto,heads", l2=[0.1]
    )
    for step in (0, 1):
        assert monitor.probe(step)["step", "part"].rows() == [(step, "residual"), (step, "head")]
    assert tunnelprobe.metrics(tmp_path / "probes.parquet")["chosen_head"].count() == 2


def test_heads_that_validation_cannot_choose_among_do_not_end_the_training(tmp_path):
    model, tokenizer = text_model()
    monitor = Monitor(model, {"d": sentences(60)}, tmp_path, tokenizer=tokenizer, layers="heads", shots=1)
    with pytest.warns(TunnelprobeWarning, match="Step 0 has no metrics.*never chosen on test"):
        assert monitor.probe(0)["chosen_layer"].to_list() == [None]
    assert table(tmp_path)["score"].count() == 4


def test_two_runs_of_one_name_are_not_read_as_one(tmp_path):
    run(tmp_path / "a/watch", 0, 2)
    run(tmp_path / "b/watch", 3)
    with pytest.raises(InputError, match='two monitored runs are both called "watch"'):
        tunnelprobe.metrics([tmp_path / f"{name}/watch/probes.parquet" for name in "ab"])


@contextmanager
def full_disk():
    """The system refuses to let any file of this process grow."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore::tunnelprobe.TunnelprobeWarning")
def test_a_full_disk_ends_no_training_and_loses_no_step(tmp_path):
    model = network()
    monitor = Monitor(model, DATA, tmp_path / "full", folds="none", **OPTIONS)
    roomy = Monitor(model, DATA, tmp_path / "roomy", folds="none", **OPTIONS)

    def probe(step):
        expected = roomy.probe(step)
        if step != 1:
            monitor.probe(step)
            return
        with pytest.warns(TunnelprobeWarning, match="only in memory: 1"), full_disk():
            found = monitor.probe(step)
        assert found["chosen_score"].equals(expected["chosen_score"])
        assert steps_of(table(tmp_path / "full")) == [0]

    assert_equal_states(train(network()), train(model, probe))
    assert table(tmp_path / "full")["step", "score"].equals(table(tmp_path / "roomy")["step", "score"])
    assert tunnelprobe.metrics(tmp_path / "full/probes.parquet")["step"].to_list() == [0, 1, 2]
    assert not list(tmp_path.rglob(".partial-*"))


def test_a_failed_step_can_be_probed_again(tmp_path):
    model = network()
    monitor = Monitor(model, DATA, tmp_path, **OPTIONS)
    model[1][1].bias.data[0] = torch.nan
    with pytest.warns(TunnelprobeWarning, match="has no probes"):
        monitor.probe(0)
    model[1][1].bias.data[0] = 0
    monitor.probe(0)
    assert table(tmp_path)["failure"].count() == 0
    assert set_aside(tmp_path) == []
