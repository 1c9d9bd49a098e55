"""Stopping on a signal, and resuming to the weights of an unbroken run."""

import multiprocessing
import os
import signal

import pytest
import torch

from dino_extend import DinoDataModule, DinoModule, train
from dino_extend.training import signals
from tests.training.runs import changed, latest, processes, saved_step, statuses

pytestmark = pytest.mark.slow

TWO_EPOCHS = "train.num_epochs=2"
PATIENCE = 120  # seconds; only a hang takes so long


def send(*numbers):
    return lambda _: [signal.raise_signal(number) for number in numbers]


def train_until_stopped(spec, overrides, number):
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as stop:
        train(spec, overrides)
    assert number == signal.SIGINT or stop.value.code == 143


@pytest.mark.parametrize(
    ("mode", "number", "hook", "step", "saved"),
    [
        ("distill", signal.SIGINT, "on_train_batch_start", 3, 4),
        ("distill", signal.SIGTERM, "validation_step", 3, 3),
        ("off", signal.SIGTERM, "on_train_batch_start", 1, 2),
        ("off", signal.SIGINT, "on_train_batch_start", 2, 3),
        ("exact", signal.SIGTERM, "on_train_batch_start", 4, 5),
    ],
)
def test_a_signal_saves_first(spec, unbroken, once, mode, number, hook, step, saved):
    overrides = [TWO_EPOCHS, f"train.retention.mode={mode}"]
    expected, handlers = unbroken(*overrides), list(map(signal.getsignal, signals.SIGNALS))
    once(hook, step, send(number))
    train_until_stopped(spec, overrides, number)
    assert saved_step(latest(spec)) == saved and "Stopped on request" in statuses(spec)[-1]["message"]
    assert list(map(signal.getsignal, signals.SIGNALS)) == handlers

    resumed = train(spec, overrides)
    assert not changed(resumed.checkpoint, expected.checkpoint)
    # A validation that was cut short leaves no metrics.
    assert resumed.comparison.history == expected.comparison.history[saved == 3 :]


def test_a_signal_waits_for_accumulated_gradients(spec, unbroken, once):
    overrides = ["train.accumulate_grad_batches=2", "dataset.batch_size=1", "model.dropout_ratio=0.1"]
    expected = unbroken(*overrides)
    once("on_train_batch_start", 1, send(signal.SIGTERM))
    train_until_stopped(spec, overrides, signal.SIGTERM)
    assert saved_step(latest(spec)) == 2
    assert not changed(train(spec, overrides).checkpoint, expected.checkpoint)


@pytest.mark.parametrize(("echo_seconds", "saves"), [(1e9, True), (-1, False)])
def test_a_second_ctrl_c_stops_at_once_unless_it_is_an_echo(spec, once, monkeypatch, echo_seconds, saves):
    def press_twice(_):
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "ECHO_SECONDS", echo_seconds)
        signal.raise_signal(signal.SIGINT)

    once("on_train_batch_start", 0, press_twice)
    train_until_stopped(spec, [], signal.SIGINT)
    assert latest(spec).exists() == saves


def test_before_training_there_is_nothing_to_wait_for(spec, monkeypatch):
    monkeypatch.setattr(DinoDataModule, "detect_baseline", send(signal.SIGINT))
    train_until_stopped(spec, [], signal.SIGINT)
    assert "Stopped at once" in statuses(spec)[-1]["message"] and not latest(spec).exists()


def test_a_resumed_run_keeps_its_workers_from_epoch_to_epoch(spec, unbroken, once):
    overrides, workers = [TWO_EPOCHS, "train.retention.mode=distill"], []
    expected, others = unbroken(*overrides), set(multiprocessing.active_children())
    once("on_train_batch_start", 0, send(signal.SIGINT))
    train_until_stopped(spec, [*overrides, "dataset.workers=1"], signal.SIGINT)
    for step in (2, 4):
        once("on_train_batch_start", step, lambda _: workers.append(set(multiprocessing.active_children()) - others))
    assert not changed(train(spec, [*overrides, "dataset.workers=1"]).checkpoint, expected.checkpoint)
    assert workers[0] == workers[1] != set()
    assert set(multiprocessing.active_children()) <= others


def train_in_own_group(spec, overrides, pipe):
    """Pauses in the fourth step, until it has been sent a signal."""

    def pause(module, *_):
        if module.global_step == 4:
            assert multiprocessing.active_children()
            pipe.send("paused")
            pipe.recv()

    os.setpgid(0, 0)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # as in a process that a user starts
    DinoModule.on_train_batch_end = pause
    try:
        train(spec, overrides)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@pytest.mark.parametrize("number", signals.SIGNALS)
def test_a_signal_to_the_workers_too(spec, unbroken, number):
    overrides = [TWO_EPOCHS, "train.retention.mode=distill"]
    ours, theirs = multiprocessing.Pipe()
    process = processes().Process(target=train_in_own_group, args=(spec, [*overrides, "dataset.workers=2"], theirs))
    process.start()
    try:
        assert ours.poll(PATIENCE)
        os.killpg(process.pid, number)
        ours.send("signalled")
        process.join(PATIENCE)
    finally:
        process.kill()
    assert process.exitcode == 128 + number and saved_step(latest(spec)) == 5
    assert not changed(train(spec, overrides).checkpoint, unbroken(*overrides).checkpoint)
