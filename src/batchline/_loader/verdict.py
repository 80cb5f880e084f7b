"""From a loader's timings to the cause of the consumer's waiting, and a cure. `stats()` and `bench` share it."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from batchline._loader.producer import INDEXED, MANY_READERS, ONE_READER
from batchline._loader.stats import Meter, Stats
from batchline._workers.cores import share_of_cores
from batchline._workers.protocol import WorkerConfig
from batchline._workers.tuning import NEGLIGIBLE_WAIT, WAITS, needed_workers, useful_workers

_CHEAPER = {
    "read": "Read fewer fields, pack small files into shards, or give your dataset __getitems__ or __getbatch__.",
    "transform": "Make it cheaper: use batchline.vision for images, store smaller samples, or do part of it in "
    "batch_transform or on the device.",
    "collate": "Make it cheaper: use the default collation or Pad, and fewer, larger and narrower arrays in a sample.",
}
_STAGE_NAMES = {"read": "Reading", "transform": "The transform", "collate": "Collation"}


class Verdict(NamedTuple):
    cause: str  # "none", "startup", "sample", "io", "read", "transform", "collate", "device" or "transfer"
    advice: str
    workers: int | None = None  # to try


_TOO_SHORT = Verdict("none", "Most of the wait was for the first batch. Run for longer to judge the rest.")


def report(meter: Meter, config: WorkerConfig, reading: str, may_adapt: bool) -> Stats:
    """A copy of the totals that prints its verdict. With `may_adapt`, the loader takes "adaptive"."""
    stats = replace(meter.add_up(), workers=config.count, backend=config.backend if config.count else None)
    # A loop may ask in every step, so the verdict waits until it is printed.
    then = copy(meter)
    then.totals, then.pending, then.steps = copy(stats), [], meter.steps.copy()
    stats._report = partial(_text, then, config, reading, may_adapt)
    return stats


def _text(meter: Meter, config: WorkerConfig, reading: str, may_adapt: bool) -> str:
    if not (stats := meter.totals).batches:
        return "No batch has been loaded yet."
    workers = f"{config.count} worker{'s' * (config.count > 1)} ({config.backend})"
    stages = ", ".join(f"{stage} {seconds:.3g} s" for stage, seconds in stage_seconds(stats).items() if seconds)
    verdict = judge(meter, config, reading)
    adapts = may_adapt and verdict.workers and reading != MANY_READERS and not config.adaptive
    advice = verdict.advice
    if verdict.workers and config.adaptive:
        advice += (
            " These totals include the time in which 'adaptive' added workers. "
            f"To start with enough, try num_workers={verdict.workers}."
        )
    elif verdict.workers is not None:
        advice += f" Try num_workers={verdict.workers}" + (", or 'adaptive'." if adapts else ".")
    return (
        f"{stats.batches:,} batches ({stats.samples:,} samples) in {stats.elapsed_seconds:.3g} s, "
        f"with {workers if config.count else 'no workers'}. Your loop waited {stats.wait_seconds:.3g} s "
        f"({stats.wait_seconds / stats.elapsed_seconds:.0%}), {stats.startup_seconds:.3g} s of it for first batches.\n"
        f"Time in each stage, over all workers: {stages}.\n{advice}"
    )


def stage_seconds(stats: Stats) -> dict[str, float]:
    return {stage: getattr(stats, f"{stage}_seconds") for stage in ("read", "transform", "collate", "device")}


def judge(meter: Meter, config: WorkerConfig, reading: str, cores: int | None = None) -> Verdict:
    stats, work = meter.add_up(), meter.work_seconds
    # One start is paid once, however long the run.
    waited = stats.wait_seconds - (stats.startup_seconds if meter.passes == 1 < stats.batches else 0)
    idle = work < 0.25 * config.count * stats.elapsed_seconds  # then the wait is only the cost of `next()` itself
    if waited < NEGLIGIBLE_WAIT * (3 if idle else 1) * stats.elapsed_seconds:
        if stats.startup_seconds > 0.25 * stats.elapsed_seconds:
            return _TOO_SHORT
        return Verdict("none", "The loader is not the bottleneck, so a faster one would gain little.")
    if meter.passes > 1 and config.count and not config.persistent and stats.startup_seconds > 0.4 * waited:
        return Verdict(
            "startup",
            f"The workers start again in each of the {meter.passes} epochs, and your loop waits for that. "
            "Try persistent_workers=True.",
        )
    outliers = [slow for slow in stats.slowest if slow.seconds > 5 * (work - slow.seconds) / stats.batches]
    if sum(slow.seconds for slow in outliers) > 0.25 * waited:
        seconds, description = outliers[0]
        if stats.wait_seconds - waited > max(seconds, 2 * waited):  # it may only have waited for the first downloads
            return _TOO_SHORT
        return Verdict(
            "sample",
            f"Loading {description} took {seconds:.3g} s, and the batches behind it had to wait. "
            "Unless it was waiting for a download, repair it or leave it out; slowest lists any others.",
        )
    stages = stage_seconds(stats)
    stage = max(stages, key=stages.__getitem__)
    if stages["device"] > max(0.5 * waited, (work if stage != "device" else 0) / max(config.count, 1)):
        return Verdict(
            "device",
            "Converting batches and copying them to the device takes most of the time. "
            "Keep them in a narrow type such as uint8, and convert on the device.",
        )
    if config.count and config.backend != "threads" and work < 0.3 * waited:
        return Verdict(
            "transfer",
            "Passing a batch from a worker takes longer than making it. Larger batches help, and so do arrays in place "
            "of Python objects.",
            0,
        )
    return _judge_work(meter, config, reading, "read" if stage == "device" else stage, cores or share_of_cores())


def _judge_work(meter: Meter, config: WorkerConfig, reading: str, stage: str, cores: int) -> Verdict:
    stats = meter.totals
    blocked = meter.blocked / meter.probed if meter.probed else 0.0
    cause = f"{_STAGE_NAMES[stage]} takes most of the time"
    step, seconds = max(meter.steps.items(), key=lambda item: item[1], default=("", 0.0))
    if seconds > 0.4 * stage_seconds(stats)[stage]:
        cause += f", above all in {step}"
    else:
        step = ""
    if config.backend == "threads" and blocked > WAITS and 0.75 < (1 - blocked) * config.count < 1.25:
        cause += ". Only one thread runs at a time, so if that is Python code, try backend='processes'"
    if blocked > WAITS:
        cause += f". It waits {blocked:.0%} of that time, as for a disk or a network"
    # Enough to make batches as fast as the consumer takes them, and no more than can run.
    needed = needed_workers(meter.work_seconds, stats.elapsed_seconds - stats.wait_seconds)
    count = min(max(needed, config.count + 1), useful_workers(blocked, cores))
    kind = "io" if blocked > WAITS else stage
    if stage == "read" and reading == ONE_READER:
        if blocked > WAITS and step:
            return Verdict(kind, f"{cause}. Try concurrency={max(count, 2)} in that stage.")
        return Verdict(
            kind,
            f"{cause}. One reader runs all of a stream's stages: move the work to the loader's transform, "
            "or put split_by_worker() before it, and use workers.",
        )
    if count > config.count:
        return Verdict(kind, f"{cause}.", count)
    cure = _CHEAPER[stage] if stage != "read" or reading == INDEXED else "Make the stream's stages cheaper."
    if stage == "transform" and (not meter.steps or step.endswith(" Compose")):
        cure += " To time each of its steps, pass them as a list."
    return Verdict(kind, f"{cause}, and more workers would find no free core. {cure}")
