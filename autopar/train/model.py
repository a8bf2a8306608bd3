"""The loops of training and evaluation."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar, cast

from .. import context, nn
from .._keys import accepted
from ..common.api import prepare
from ..common.dtype import float32
from ..common.tensor import Tensor
from ..context import ParallelMode
from ..ops._settings import at_least
from . import _position, amp
from ._feeding import batches, on_any_rank, size_of
from ._reader import Reader
from ._recorder import Recorder
from ._run import EvalOnly, Run
from .callback import Callback, _InternalCallbackParam
from .serialization import _cells, _optimizers

__all__ = ["Model", "ParallelMode"]

Callbacks = Callback | Sequence[Callback] | None
F = TypeVar("F", bound=Callable[..., Any])


def _in_its_settings(method: F) -> F:
    """Let a Model's loop and callbacks see the settings of its network's AutoParallel, if it has one."""

    @functools.wraps(method)
    def run(self: "Model", *args: Any, **kwargs: Any) -> Any:
        with context._using(self._train_network._parallel_settings()):
            return method(self, *args, **kwargs)

    return cast(F, run)


class Model:
    """A network, with what it takes to train and evaluate it. Without `loss_fn`, the network gives the loss.

    `metrics` is a dict of Metrics, or a set of their names. They are given the outputs of `eval_network`, if
    there is one: all, or those at `eval_indexes`, the places of the loss, the predictions and the labels.
    `amp_level` and the other keywords are those of `amp.build_train_network`.
    """

    def __init__(
        self,
        network: nn.Cell,
        loss_fn: Callable[..., Tensor] | None = None,
        optimizer: nn.Optimizer | None = None,
        metrics: Any = None,
        eval_network: nn.Cell | None = None,
        eval_indexes: Sequence[int] | None = None,
        amp_level: str = "O0",
        boost_level: str = "O0",
        **kwargs: Any,
    ) -> None:
        settings = amp.settings_of(amp_level, boost_level, kwargs)
        self._network, self._loss_fn, self._optimizer = network, loss_fn, optimizer
        self._loss_scale_manager = settings["loss_scale_manager"]
        if optimizer is not None:
            self._train_network: nn.Cell = amp.build_train_network(network, optimizer, loss_fn, **settings)
        elif kwargs.get("loss_scale_manager") is not None:
            raise ValueError("For 'Model', 'loss_scale_manager' needs an 'optimizer'")
        else:
            self._train_network = amp.cast_with_loss(network, loss_fn, settings)
        self._metric_fns = _as_metrics(metrics)
        if eval_indexes is not None and len(eval_indexes) != 3:
            raise ValueError(f"For 'Model', 'eval_indexes' should have three items, but got {eval_indexes}")
        if eval_network is None and loss_fn is not None:
            eval_network = nn.WithEvalCell(network, loss_fn, settings["cast_model_type"] is not float32)
            eval_indexes = 0, 1, 2
        if eval_network is None and self._metric_fns:
            raise ValueError("For 'Model', 'metrics' needs either 'loss_fn' or 'eval_network'")
        self._eval_network, self._eval_indexes = eval_network, eval_indexes

    @property
    def train_network(self) -> nn.Cell:
        return self._train_network

    @property
    def eval_network(self) -> nn.Cell | None:
        return self._eval_network

    @property
    def predict_network(self) -> nn.Cell:
        return self._network

    @_in_its_settings
    def train(
        self,
        epoch: int,
        train_dataset: Any,
        callbacks: Callbacks = None,
        dataset_sink_mode: bool = False,
        sink_size: int = -1,
        initial_epoch: int = 0,
    ) -> None:
        """Take a step for each batch, until `epoch` passes over the data are done; `initial_epoch` already are.

        After a file of `ModelCheckpoint` was loaded, `initial_epoch` may be the epoch that it was saved in, or
        the number of whole ones: training goes on at the next step, and other data is refused.
        As on MindSpore's CPU, callbacks run at every step, whatever `dataset_sink_mode` says.
        """
        _check_sink_size(train_dataset, dataset_sink_mode, sink_size)
        self._train(epoch, train_dataset, callbacks, initial_epoch, lambda run: None)

    @_in_its_settings
    def fit(
        self,
        epoch: int,
        train_dataset: Any,
        valid_dataset: Any = None,
        valid_frequency: int | Sequence[int] = 1,
        callbacks: Callbacks = None,
        dataset_sink_mode: bool = False,
        valid_dataset_sink_mode: bool = False,
        sink_size: int = -1,
        initial_epoch: int = 0,
    ) -> dict[str, Any]:
        """`train`, with `eval` after every `valid_frequency` epochs, or after those listed. Gives the last metrics.

        A callback finds them in `eval_results` at the end of such an epoch. Of its methods, only those named
        `on_eval_...` are called in an evaluation.
        """
        if valid_dataset is not None and not self._metric_fns:
            raise ValueError("For 'Model.fit', there is nothing to measure: make the Model with 'metrics'")
        if isinstance(valid_frequency, int):
            valid_frequency = range(0, epoch + 1, at_least("valid_frequency", valid_frequency))
        due = () if valid_dataset is None else valid_frequency
        results: dict[str, Any] = {}

        def evaluate(run: Run) -> None:
            run.state["eval_results"] = {}
            if run.state["cur_epoch_num"] in due:
                own = [EvalOnly(callback) for callback in run.callbacks]
                run.state["eval_results"] = run.state["metrics"] = self.eval(valid_dataset, own)
                results.update(run.state["metrics"])

        _check_sink_size(train_dataset, dataset_sink_mode, sink_size)
        self._train(epoch, train_dataset, callbacks, initial_epoch, evaluate)
        return results

    def _train(
        self,
        epoch: int,
        train_dataset: Any,
        callbacks: Callbacks,
        initial_epoch: int,
        after_steps: Callable[[Run], None],
    ) -> None:
        position = self._position_for(at_least("initial_epoch", initial_epoch, 0))
        if initial_epoch >= at_least("epoch", epoch) and not (position and position.epoch == epoch):
            raise ValueError(
                f"'initial_epoch' should be less than 'epoch', but got {initial_epoch} and {epoch}"
            )
        if context.get_context("precompile_only"):
            return _compile(self._train_network.set_train(), train_dataset)
        listed = _as_list(callbacks)
        reader = (recorder := Recorder(listed, train_dataset)).reader
        done, steps, begun = initial_epoch, initial_epoch * max(reader.size, 0), None
        if position and not (initial_epoch or reader.has_size_of(position)):
            position = None
        if position:
            remaining = reader.resume(position, _cells(self._train_network))
            done, steps = position.epoch, position.step
            if remaining:
                done, begun = done - 1, (position.step_in_epoch, remaining)
        elif initial_epoch:
            reader.pass_count = initial_epoch
        for cell in _cells(self._train_network):
            _position.loaded.pop(cell, None)
        with self._run(
            "train", self._train_network, train_dataset, reader, listed, epoch, done, steps, recorder
        ) as run:
            if position:
                recorder.restore_callbacks(position)
            for number in range(done + 1, epoch + 1):
                run.epoch(number, self._follow_loss_scale, *begun or (0, reader.next_pass()))
                begun = None
                after_steps(run)
                run.notify("epoch_end")
                if run.should_stop():
                    break

    def _position_for(self, initial_epoch: int) -> _position.Position | None:
        """That of the loaded checkpoint, if `initial_epoch` asks to go on from it."""
        optimizers = _optimizers(self._train_network)
        # Weights that were loaded without the optimizer's state start a new run, unless an epoch is given.
        cells = [*optimizers, self._train_network, self._network] if initial_epoch else optimizers
        position = next(filter(None, map(_position.loaded.get, cells)), None)
        if not position or not position.readings:
            return None
        whole_epochs = position.epoch - (not position.ends_epoch)
        return position if initial_epoch in (position.epoch, whole_epochs) else None

    @_in_its_settings
    def eval(
        self, valid_dataset: Any, callbacks: Callbacks = None, dataset_sink_mode: bool = False
    ) -> dict[str, Any]:
        """Each metric over the data. In the automatic modes that is all ranks' rows, each counted once."""
        if not self._metric_fns or self._eval_network is None:
            raise ValueError("For 'Model.eval', there is nothing to measure: make the Model with 'metrics'")
        if context.get_context("precompile_only"):
            _compile(self._eval_network.set_train(False), valid_dataset)
            return {}
        for metric in self._metric_fns.values():
            metric.clear()
        reader = Reader(valid_dataset, with_checksums=False)
        with self._run("eval", self._eval_network, valid_dataset, reader, _as_list(callbacks)) as run:
            run.epoch(1, self._update_metrics, 0, reader.next_pass())
            run.notify("epoch_end")
            results = run.state["metrics"] = {
                name: metric.eval() for name, metric in self._metric_fns.items()
            }
        return results

    def predict(self, *predict_data: Any) -> Any:
        return self._network.set_train(False)(*predict_data)

    build = accepted("Model.build", ", where the first step compiles")

    @_in_its_settings
    def infer_train_layout(
        self, train_dataset: Any, dataset_sink_mode: bool = True, sink_size: int = -1
    ) -> dict[str, tuple[Any, ...]]:
        """Compile for `train`'s first batch, and give `parameter_layout_dict`. All ranks must call it."""
        _require_automatic_mode("infer_train_layout")
        _compile(self._train_network.set_train(), train_dataset)
        return self._train_network.parameter_layout_dict

    @_in_its_settings
    def infer_predict_layout(self, *predict_data: Any) -> dict[str, tuple[Any, ...]]:
        """Compile for `predict`, for inputs of their global shapes, and give `parameter_layout_dict`."""
        _require_automatic_mode("infer_predict_layout")
        self._network.set_train(False).compile(*predict_data)
        return self._network.parameter_layout_dict

    def _follow_loss_scale(self, outputs: Any) -> None:
        if self._optimizer is not None and isinstance(self._train_network, nn.TrainOneStepWithLossScaleCell):
            self._loss_scale_manager.update_loss_scale(bool(outputs[1]))

    def _update_metrics(self, outputs: Any) -> None:
        outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
        if self._eval_indexes is not None and max(self._eval_indexes) >= len(outputs):
            raise ValueError(f"'eval_indexes' is {self._eval_indexes}, but there are {len(outputs)} outputs")
        for metric in self._metric_fns.values():
            if self._eval_indexes is None:
                metric.update(*outputs)
            else:
                places = self._eval_indexes[:1] if isinstance(metric, nn.Loss) else self._eval_indexes[1:]
                metric.update(*(outputs[place] for place in places))

    @contextmanager
    def _run(
        self,
        mode: str,
        network: nn.Cell,
        dataset: Any,
        reader: Reader,
        listed: list[Callback],
        epochs: int = 1,
        done: int = 0,
        steps: int = 0,
        recorder: Recorder | None = None,
    ) -> Iterator[Run]:
        state = _InternalCallbackParam(
            {f"{mode}_network": network, "train_dataset" if mode == "train" else "valid_dataset": dataset},
            mode=mode,
            network=self._network,
            loss_fn=self._loss_fn,
            optimizer=self._optimizer,
            list_callback=listed,
            parallel_mode=context.get_auto_parallel_context("parallel_mode"),
            device_number=context.get_auto_parallel_context("device_num"),
            dataset_sink_mode=False,
            batch_num=reader.size,
            epoch_num=epochs,
            cur_epoch_num=done,
            cur_step_num=steps,
            _is_cut_short=False,
        )
        with ExitStack() as stack:
            run = Run(network, [stack.enter_context(item) or item for item in listed], state, recorder)
            run.notify("begin")
            yield run
            run.notify("end")


def _check_sink_size(dataset: Any, is_sunk: bool, sink_size: int) -> None:
    if is_sunk and sink_size != -1 and on_any_rank(sink_size != size_of(dataset)):
        raise ValueError(
            f"'sink_size' is {sink_size}, but an epoch of a Model is one pass, of {size_of(dataset)} batches. "
            "Leave it out and count passes, or write the loop with DatasetHelper, which takes a sink_size."
        )


def _as_list(callbacks: Callbacks) -> list[Callback]:
    listed = [] if callbacks is None else list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(f"'callbacks' should be a Callback or a list of them, but holds {callback!r}")
    return listed


def _compile(network: nn.Cell, dataset: Any) -> None:
    """Compile for the first batch, and run nothing."""
    with closing(batches(dataset)) as remaining:
        for batch in itertools.islice(remaining, 1):
            if context.get_context("precompile_only"):
                network(*batch)
            else:
                prepare(network, batch)


def _require_automatic_mode(method: str) -> None:
    if not context._tensors_are_global():
        raise RuntimeError(f"For '{method}', 'parallel_mode' should be one of the automatic modes")


def _as_metrics(metrics: Any) -> dict[str, nn.Metric]:
    if isinstance(metrics, set | list | tuple):
        return {name: nn.get_metric_fn(name) for name in sorted(metrics)}
    if not isinstance(metrics, Mapping | None) or not all(
        isinstance(metric, nn.Metric) for metric in (metrics or {}).values()
    ):
        raise TypeError(f"'metrics' should be a dict of Metrics or a set of their names, but got {metrics!r}")
    return dict(metrics or {})
