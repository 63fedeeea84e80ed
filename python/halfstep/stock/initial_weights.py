"""The random weights that a model starts from, drawn as the native engine draws them."""

from typing import Any

import torch

from .data.stream import child_key, fill_normal

# The families that both engines have. Each draws all its weights from normal distributions.
SHARED_FAMILIES = (
    *(
        "albert",
        "bart",
        "bert",
        "electra",
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
    ),
)


def draw(parameter: torch.Tensor, name: str, seed: int, deviation: float) -> None:
    """Overwrites `parameter` with values that depend only on the seed and its name."""
    values = torch.empty(parameter.shape, dtype=torch.float32)
    fill_normal(child_key(child_key(seed, "weights"), name), deviation, values.view(-1).numpy())
    parameter.detach().copy_(values)


def draw_like_native(model: Any, seed: int) -> None:
    """Gives a new model of a shared family the weights that it has under the native engine."""
    config = model.config
    if config.model_type not in SHARED_FAMILIES:
        return
    usual = config.init_std if config.model_type == "bart" else config.initializer_range
    for name, parameter in model.named_parameters():
        # GPT-2 scales down the layers that add to the residual stream.
        is_scaled = config.model_type == "gpt2" and name.endswith("c_proj.weight")
        if parameter.ndim > 1:
            draw(parameter, name, seed, usual / (2 * config.n_layer) ** 0.5 if is_scaled else usual)
