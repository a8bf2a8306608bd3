"""The public namespaces: what they export, and what they say of a name or module that they lack."""

import difflib
import dis
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn

_PRIVATE = ("autopar.cli", "autopar.engine")
_LEFT_OUT = tuple(
    f"autopar.{path}"
    for path in (
        *(
            "nn.probability",
            "numpy",
            "train.summary",
            "ops.operations._inner_ops",
            "ops.operations._quant_ops",
        ),
        *("_c_expression", "ops._grad", "nn.transformer", "parallel.nn"),
        *(
            f"ops.operations.comm_ops.{name}"
            for name in ("NeighborExchange", "NeighborExchangeV2", "_MirrorOperator")
        ),
        "train.serialization.restore_group_info_list",
        *("RowTensor", "SparseTensor", "export", "load", "train.serialization.load"),
    )
)
"""Scripts often import these for a feature that they don't run, so only using them fails."""

_OPTIMIZER_MODULES = ("ada_grad", "adafactor", "ftrl", "lamb", "lars", "lazyadam", "rmsprop", "sgd")
_MERGED = (
    *(f"autopar.nn.optim.{name}" for name in _OPTIMIZER_MODULES),
    *(f"autopar.nn.layer.{name}" for name in ("math", "timedistributed")),
)
"""MindSpore's modules whose contents stand in other files here. Each has all the names of its package."""


def publish(name: str, *submodules: str) -> None:
    """Make the module's `__all__` the names that it has imported, and the given submodules.

    From then on it, and every module below it, explains a missing name.
    """
    members = vars(sys.modules[name])
    gathered = [
        key
        for key, member in members.items()
        if not key.startswith("_") and not isinstance(member, ModuleType) and member is not publish
    ]
    members["__all__"] = sorted([*gathered, *submodules])
    _adopt(name)


def _is_below(name: str, packages: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def _adopt(package: str) -> None:
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and _is_below(name, (package,)) and not _is_below(name, _PRIVATE):
            module.__class__ = _Namespace


def _lacking(path: str) -> str:
    parent, _, name = path.rpartition(".")
    nearest = difflib.get_close_matches(name, dir(sys.modules[parent]), n=1, cutoff=0.8)
    hint = f" The nearest name is '{nearest[0]}'." if nearest else ""
    return (
        f"{parent} has no '{name}'. If MindSpore has it, it is a part that autopar does not implement.{hint}"
    )


def _is_importing_from(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_FROM"]


class _Namespace(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if name.startswith("__") or not name.isidentifier():
            raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")
        if path in _LEFT_OUT:
            return _LeftOut(path)
        try:
            return importlib.import_module(path)  # `mindspore.dataset` needs no import of its own
        except ModuleNotFoundError as error:
            if error.name != path:
                raise
        # `from module import name` would replace an AttributeError's message with its own.
        raise (ImportError if _is_importing_from(sys._getframe(1)) else AttributeError)(_lacking(path))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, ModuleType):  # how a submodule that is imported later arrives
            _adopt(f"{self.__name__}.{name}")


class _LeftOut(ModuleType):
    """Stands for a left-out module, and for each name that is imported from one."""

    def _refusal(self) -> str:
        return f"MindSpore has {self.__name__.partition('.')[2]}, but autopar does not implement it."

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self._refusal()} So there is no '{name}'.")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(self._refusal())

    __mro_entries__ = __call__


class _LastResort(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Is asked for a module when no other finder has it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if _is_below(name, _LEFT_OUT) or name in _MERGED:
            return ModuleSpec(name, self, is_package=True)
        if name.startswith("autopar.") and not _is_below(name, _PRIVATE):
            raise ModuleNotFoundError(_lacking(name), name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if spec.name not in _MERGED:
            return _LeftOut(spec.name)
        module, package = _Namespace(spec.name), sys.modules[spec.name.rpartition(".")[0]]
        vars(module).update({name: getattr(package, name) for name in ("__all__", *package.__all__)})
        return module

    def exec_module(self, module: ModuleType) -> None:
        """It has no code."""


sys.meta_path.append(_LastResort())
