"""batchline's loader in Hugging Face's `Trainer`."""

import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch.utils import data

from batchline._collate.fieldwise import Spec
from batchline._collate.tensors import to_tensor
from batchline._collate.tree import map_leaves
from batchline._context.running import keyed
from batchline._context.user_code import length_of
from batchline._errors import StateError
from batchline._loader.loader import DataLoader
from batchline._loader.state import plain
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import is_indexed
from batchline._transforms.fieldwise import as_transform
from batchline._transforms.protocol import Transform
from batchline._types import Batch, Sample

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_ORDER_OPTIONS = {"shuffle", "sampler", "batch_sampler"}


class _TrainerLoader(DataLoader):
    """Trainer works out its epoch from its step count, which for data with no length always gives 0."""

    epochs_ahead = 0

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch + self.epochs_ahead)


class _Transformed(data.Dataset):
    """Each sample's draws follow from its index, so evaluations can be compared."""

    def __init__(self, samples: Sample, transform: Transform) -> None:
        self._samples, self._transform = samples, transform

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        with keyed(index):
            return self._transform(self._samples[index])


class _TransformedStream(data.IterableDataset):
    def __init__(self, samples: Sample, transform: Transform) -> None:
        self._samples, self._transform = samples, transform

    def __iter__(self) -> Iterator[Sample]:
        return map(self._transform, self._samples)


class TrainerMixin(_Base):
    """Makes a Hugging Face `Trainer` train from a `batchline.DataLoader`, whose state goes into each checkpoint.

    Put it first: `class MyTrainer(TrainerMixin, Trainer)`. The loader follows the `TrainingArguments`.

    Args:
        *arguments: Those of `Trainer`.
        loader_options: Further arguments for the loader, such as `transform` or `sampler`. They override the
            `TrainingArguments`. A `transform` also applies to evaluation and prediction.
        **options: Those of `Trainer`.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        place = cls.__mro__.index(TrainerMixin)
        for number, kind in enumerate(cls.__mro__):
            if (kind.__module__, kind.__name__) == ("transformers.trainer", "Trainer"):
                if number < place:
                    raise TypeError(f"TrainerMixin must come first: class {cls.__name__}(TrainerMixin, Trainer)")
                if not hasattr(kind, "get_resumed_dataloader"):
                    found = sys.modules["transformers"].__version__
                    raise TypeError(f"TrainerMixin needs transformers 5.25 or later, not {found}: upgrade transformers")

    def __init__(
        self, *arguments: object, loader_options: Mapping[str, object] | None = None, **options: object
    ) -> None:
        self._loader_options = dict(loader_options or {})
        self._loader: _TrainerLoader | None = None
        if "batch_size" in self._loader_options:
            raise ValueError("loader_options cannot hold batch_size: Trainer counts by per_device_train_batch_size")
        super().__init__(*arguments, **options)

    def train(self, *arguments: object, **options: object) -> object:
        try:
            return super().train(*arguments, **options)
        finally:
            if self._loader is not None:
                self._loader.close()

    def get_train_dataloader(self) -> DataLoader:
        if (dataset := self.train_dataset) is None:
            raise ValueError("Trainer: training requires a train_dataset.")
        args, collate, own = self.args, self.data_collator, self._loader_options
        # A transform may need the very columns that the model does not take, so with one they are dropped after it.
        if type(dataset).__module__ == "datasets.arrow_dataset" and "transform" not in own:
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="Training")
        ranks = self._data_ranks()
        split = self.accelerator.split_batches
        options = {
            "batch_size": self._train_batch_size // ranks["world_size"] if split else self._train_batch_size,
            "drop_last": args.dataloader_drop_last,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "collate_fn": collate,
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor or 2,
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
            "output": "torch",
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
            **({} if "distributed" in own else ranks),
            **({} if _ORDER_OPTIONS & own.keys() else self._order_options(dataset)),
            **own,
        }
        if options.get("batch_sampler") is not None:
            del options["batch_size"]
        return _TrainerLoader(dataset, **options)

    def _get_dataloader(self, dataset: data.Dataset, description: str, *rest: object, **options: object) -> object:
        """Trainer's own loaders, for evaluation and prediction. `batch_transform` is for training alone."""
        if (transform := as_transform(cast(Spec, self._loader_options.get("transform")))) is not None:
            samples = as_dataset(dataset)
            dataset = (_Transformed if is_indexed(samples) else _TransformedStream)(samples, transform)
        return super()._get_dataloader(dataset, description, *rest, **options)

    def _get_collator_with_removed_columns(self, collator: Transform, description: str | None = None) -> object:
        if description != "Training":  # Accelerate splits only tensors over the ranks
            collator = as_transform([collator, partial(map_leaves, to_tensor)]) or collator
        return super()._get_collator_with_removed_columns(collator, description)

    def _prepare_input(self, data: Batch) -> Batch:
        return super()._prepare_input(to_tensor(data))  # so that one collator also serves Trainer's evaluation

    def _data_ranks(self) -> dict[str, int]:
        if self.get_sp_size() > 1:
            raise ValueError("TrainerMixin cannot go with sequence parallelism, which rebuilds the loader")
        alike = self.get_tp_size() * self.get_cp_size()  # neighbouring ranks that take the same batches
        return {"rank": self.args.process_index // alike, "world_size": self.args.world_size // alike}

    def _order_options(self, dataset: data.Dataset) -> dict[str, object]:
        """Trainer's choice of order, which leaves the split over ranks to the loader."""
        if not is_indexed(as_dataset(dataset)):
            return {"presplit": False} if isinstance(dataset, data.IterableDataset) else {}
        sampler = self._get_train_sampler(dataset)
        if sampler is None or type(sampler) is data.SequentialSampler:
            return {}
        if type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == len(dataset):
            return {"shuffle": True}
        if type(sampler).__name__ == "BatchRebalanceSampler":
            return {"batch_sampler": sampler, "presplit": True, "drop_last": False}
        return {"sampler": sampler, "presplit": isinstance(sampler, data.DistributedSampler)}

    def set_initial_training_values(self, args: object, dataloader: object, *rest: object, **options: object) -> object:
        # This is the loader that training uses; callbacks and users may call get_train_dataloader for others.
        if not isinstance(dataloader, _TrainerLoader):
            raise TypeError(
                "TrainerMixin must make the training loader itself, but get_train_dataloader() gave a "
                f"{type(dataloader).__name__}; pass its arguments as loader_options="
            )
        self._loader = dataloader
        return super().set_initial_training_values(args, dataloader, *rest, **options)

    def get_resumed_dataloader(self, dataloader: object, num_batches: int) -> object:
        return dataloader  # it has loaded its state, and needs to skip nothing

    def _state_files(self, checkpoint: str) -> tuple[Path, Path]:
        """Where a state that all ranks share goes, and where one of this rank's own."""
        folder = Path(checkpoint)
        return folder / "batchline_state.json", folder / f"batchline_state_{self.args.process_index}.json"

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._loader is not None:
            state = self._loader.state_dict()
            shared, own = self._state_files(output_dir)
            if "extra" in state and self.args.world_size > 1:
                own.write_text(json.dumps(plain(state)))
            elif self.args.should_save:
                shared.write_text(json.dumps(plain(state)))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and self._loader is not None and not self.args.ignore_data_skip:
            self._resume_loader(self._loader, checkpoint)

    def _resume_loader(self, loader: _TrainerLoader, checkpoint: str) -> None:
        steps, window = length_of(loader), self.args.gradient_accumulation_steps
        updates = self.state.max_steps if steps is None else math.ceil(steps / window)
        counted_epoch, counted_updates = divmod(self.state.global_step, max(updates, 1))
        shared, own = self._state_files(checkpoint)
        path = own if own.exists() else shared
        try:
            loader.load_state_dict(json.loads(path.read_text()))
        except FileNotFoundError:
            if not counted_updates:
                return
            raise StateError(
                f"{checkpoint} was saved in mid-epoch and has no {shared.name}, as happens without TrainerMixin or "
                "under save_only_model. With ignore_data_skip=True, training goes on from that epoch's start"
            ) from None
        except ValueError as error:
            raise StateError(f"cannot resume the data from {path}: {error}") from error
        epoch, step = loader.epoch, 0
        if steps is not None:
            epoch, step = (epoch + 1, 0) if loader.step >= steps else (epoch, loader.step)
            if step != counted_updates * window:
                warnings.warn(
                    f"the data resumes at batch {step} of its epoch, but Trainer counts {counted_updates * window}, so "
                    "this epoch will be cut short. The batch size, world size or accumulation has changed, or whole "
                    "batches were skipped, which on_error='replace' avoids",
                    RuntimeWarning,
                    stacklevel=2,
                )
        loader.epochs_ahead = epoch - counted_epoch
