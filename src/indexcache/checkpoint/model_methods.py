"""The methods of a transformers model that would overlook weights which are not in its state dict."""

import functools
import os
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from indexcache.checkpoint import hub
from indexcache.checkpoint.rewrite import plan_rewrite
from indexcache.checkpoint.stand_ins import StoredModule, stored_modules
from indexcache.files import new_folder


def replace_methods(model: Any) -> None:
    """On the model and the models inside it. A partial, unlike a closure, follows its model through a deep copy."""
    from transformers import PreTrainedModel

    for part in model.modules():
        if isinstance(part, PreTrainedModel) and stored_modules(part):
            write: Any = _save_pretrained if part is model else _refuse_to_save_a_part
            vars(part).update(
                write_checkpoint=write,  # which a patch calls, with a config that states its pattern
                save_pretrained=functools.partial(write, part),
                resize_token_embeddings=functools.partial(_resize_token_embeddings, part),
            )


def _save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
) -> None:
    if vars(model).get("_hf_peft_config_loaded"):  # transformers then saves only the adapter
        type(model).save_pretrained(model, save_directory, is_main_process, state_dict)
    elif is_main_process:
        if (rewrite := plan_rewrite(model, state_dict=state_dict)) is None:
            raise ValueError(f"the model cannot be saved, since it no longer has the tensors of {model.source_folder}")
        with new_folder(save_directory, may_stay=_is_no_part_of_a_model) as folder:
            rewrite.write(folder)


def _is_no_part_of_a_model(path: Path) -> bool:
    """As a tokenizer is, or the checkpoints and logs in a Trainer's folder."""
    return (
        path.name not in (hub.CONFIG_FILE, hub.GENERATION_FILE, hub.MODELOPT_FILE) and ".safetensors" not in path.name
    )


def _refuse_to_save_a_part(part: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(f"this {type(part).__name__} is part of a quantised or streamed model; save the whole model")


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(x, StoredModule) for x in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise ValueError(
            "the embedding or the output head is quantised or streamed, so it cannot be resized; "
            "if it is streamed, load the model with a larger max_memory"
        )
    return type(model).resize_token_embeddings(model, *args, **kwargs)
