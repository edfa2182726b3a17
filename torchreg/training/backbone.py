"""The training mode of a module's backbone, and workarounds for Lightning's warnings and overhead."""

from typing import Any, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn

from torchreg.errors import InputError


class BackboneModule(LightningModule):
    """Keeps `backbone` in evaluation mode while none of its parameters requires a gradient."""

    backbone: nn.Module | None
    _applies_backbone: bool  # False if a subclass's `forward` assigns and applies an attribute of that name itself
    _has_set_backbone_mode = False  # whether `_apply_backbone` has put a frozen backbone in evaluation mode

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning assigns this string about 50 times per step, and `nn.Module.__setattr__` is slow.
        if name == "_current_fx_name":
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._set_frozen_backbone_mode(False)
        return self

    def on_fit_start(self) -> None:
        self._restore_validation_step()
        self._set_frozen_backbone_mode(True)  # until `on_train_start`: Lightning warns of modules in evaluation mode

    def on_train_start(self) -> None:
        self._set_frozen_backbone_mode(False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.backbone is not None:  # one without parameters leaves no key in the `state_dict`
            checkpoint["has_backbone"] = True

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("has_backbone") and self.backbone is None:
            raise InputError("The checkpoint's module has a backbone. Pass it as backbone=.")

    def _apply_backbone(self, x: Any) -> Any:
        if self.backbone is None or not self._applies_backbone:
            return x
        is_frozen = self._set_frozen_backbone_mode(False)
        if is_frozen or self.training:
            if self._has_set_backbone_mode and not is_frozen:
                self.backbone.train()
            self._has_set_backbone_mode = is_frozen
        x = self.backbone(x)
        if not isinstance(x, Tensor):
            raise InputError(f"backbone must return a tensor of features, not a {type(x).__name__}.")
        return x.to(torch.promote_types(x.dtype, torch.float32))  # the predictions get this dtype

    def _set_frozen_backbone_mode(self, is_training: bool) -> bool:
        """Return whether there is a frozen backbone."""
        backbone = self.backbone if self._applies_backbone else None
        if backbone is None or any(parameter.requires_grad for parameter in backbone.parameters()):
            return False
        backbone.train(is_training)
        return True

    def _hide_unused_validation_step(self) -> None:
        """Lightning warns of a `validation_step` without a DataLoader, so hide it until `on_fit_start`."""
        self._restore_validation_step()
        if self.trainer.state.fn == "fit" and self.trainer.limit_val_batches and not self.trainer.enable_validation:
            vars(self).setdefault("validation_step", None)

    def _restore_validation_step(self) -> None:
        if self.validation_step is None:
            del self.validation_step
