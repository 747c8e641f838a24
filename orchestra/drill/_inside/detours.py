"""Leads paths to their twins: all that Orchestra writes, and what the script adds to that."""

import os
from collections.abc import Callable
from typing import Any

from orchestra.drill._inside.twins import Twins
from orchestra.drill._inside.wrapping import Wrapper, changing, wrap, wrap_everywhere

_WEIGHTS_SUFFIX = ".safetensors"
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_READERS = ("stat", "access", "listdir", "scandir", "readlink", "listxattr", "getxattr")
_WRITERS = ("mkdir", "rmdir", "remove", "unlink", "truncate", "chmod", "utime", "setxattr")

Lead = Callable[[str], str]


def install(twins: Twins) -> None:
    _lead_orchestra(twins)
    _lead_python(twins)
    _lead_libraries(twins)


def _lead_orchestra(twins: Twins) -> None:
    def with_suffix(lead: Lead) -> Lead:
        return lambda prefix: lead(prefix.removesuffix(_WEIGHTS_SUFFIX) + _WEIGHTS_SUFFIX)

    def leading_output_dir(get: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        # On reading, since there are many ways to assign it.
        def led(args: Any, name: str) -> Any:
            value = get(args, name)
            return _led(twins.claim, value) if name == "output_dir" else value

        return led

    wrap(
        {
            "orchestra.core._arguments": {"TrainingArguments.__getattribute__": leading_output_dir},
            "orchestra.training._trainer": {
                "Trainer.save_model": _path(1, "output_dir", twins.claim)
            },
            "orchestra.hapi._model": {
                "Model.save": _path(1, "path", with_suffix(twins.claim)),
                "Model.load": _path(1, "path", with_suffix(twins.if_written)),
            },
            "orchestra.runs._run": {
                "Run.__init__": _path(1, "folder", twins.if_written),
                "Run.diff": _path(1, "other", twins.if_written),
                "Run.fork": _path(2, "to", twins.claim),
            },
        }
    )


def _lead_python(twins: Twins) -> None:
    reads, writes = _path(0, "path", twins.for_reading), _path(0, "path", twins.for_writing)

    def moves(function: Any) -> Any:
        source, target = _path(0, "src", twins.for_removing), _path(1, "dst", twins.for_writing)
        return source(target(function))

    def opens(path_keyword: str, how_keyword: str) -> Wrapper:
        def wrapper(function: Any) -> Any:
            reader = _path(0, path_keyword, twins.for_reading)(function)
            writer = _path(0, path_keyword, twins.for_writing)(function)

            def led(*args: Any, **keywords: Any) -> Any:
                how = args[1] if len(args) > 1 else keywords.get(how_keyword, "r")
                is_writing = (
                    how & _WRITING_FLAGS if isinstance(how, int) else set(how) & set("wax+")
                )
                return (writer if is_writing else reader)(*args, **keywords)

            return led

        return wrapper

    def to_hold_a_file(folder: str) -> str:
        return os.path.dirname(twins.for_writing(os.path.join(folder, "file")))

    wrap_everywhere(
        {
            "builtins": {"open": opens("file", "mode")},
            "os": {
                "open": opens("path", "flags"),
                "makedirs": _path(0, "name", twins.for_writing),
                **dict.fromkeys(_READERS, reads),
                **dict.fromkeys(_WRITERS, writes),
                **dict.fromkeys(("rename", "replace"), moves),
                **dict.fromkeys(("link", "symlink"), _path(1, "dst", twins.for_writing)),
            },
            "shutil": {"rmtree": _path(0, "path", twins.for_removing)},
            # It deletes through a default argument, which no wrapper reaches.
            "tempfile": {"_mkstemp_inner": _path(0, "dir", to_hold_a_file)},
        }
    )


def _lead_libraries(twins: Twins) -> None:
    """These are how scripts usually save and load a model, and they open files without Python."""
    safetensors = {
        "serialize_file": _path(1, "filename", twins.for_writing),
        "safe_open": _path(0, "filename", twins.for_reading),
    }
    saves = _path(1, "save_directory", twins.for_writing)
    loads = _path(1, "pretrained_model_name_or_path", twins.for_reading)
    wrap(
        {
            "torch.serialization": {
                "_open_zipfile_writer": _path(0, "name_or_buffer", twins.for_writing)
            },
            "safetensors.numpy": safetensors,
            "safetensors.torch": safetensors,
            "transformers.modeling_utils": {"PreTrainedModel.from_pretrained": loads},
            "transformers.tokenization_utils_base": {
                "PreTrainedTokenizerBase.save_pretrained": saves,
                "PreTrainedTokenizerBase.from_pretrained": loads,
            },
        }
    )


def _path(position: int, keyword: str, lead: Lead) -> Wrapper:
    def wrapper(function: Any) -> Any:
        changed = changing(position, keyword, lambda value: _led(lead, value))(function)

        def led(*args: Any, **keywords: Any) -> Any:
            # Such a path starts at a folder that is open, and so has been led already.
            is_nested = any(n.endswith("dir_fd") and v is not None for n, v in keywords.items())
            return (function if is_nested else changed)(*args, **keywords)

        return led

    return wrapper


def _led(lead: Lead, value: Any) -> Any:
    """Return *value* itself unless it is a path that leads elsewhere."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(path, str) and path) or (twin := lead(path)) == path:
        return value
    return twin
