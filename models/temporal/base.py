"""The base class of temporal backbones."""

from torch import Tensor, nn


class TemporalBackbone(nn.Module):
    """Base class of stateful sequence models, for `<temporal stage>.backbone`.

    Subclasses set `state_size` and implement `forward`. `check_backbone` tests the contract.

    The constructor receives `inputs`, `hidden`, `layers` and `dropout` positionally, `phases` if
    it declares it, and the component's `args` as keyword arguments.

    - `inputs`: Number of input features per time step.
    - `hidden`: Number of output features per time step, unless `gives_logits` is True.
    - `layers`: Number of layers.
    - `dropout`: Dropout probability.
    - `phases`: Number of phases, which may be 0. Required if `gives_logits` is True.

    Attributes:
        state_size: Length of the state vector that is carried between calls. Required; may be 0.
        causal: Whether each output depends only on the current and earlier steps. If False, the
            backbone receives each surgery complete and unpadded, and its results are reported
            as offline. Defaults to True.
        gives_logits: Whether the output is `phases` logits instead of `hidden` features. Such a
            backbone supports only phase recognition. Defaults to False.
    """

    state_size: int
    causal: bool = True
    gives_logits: bool = False

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Process consecutive time steps of a batch of surgeries.

        Batch items must not affect each other. For a causal backbone, one call on T steps must
        equal T calls on one step each, with the state passed along.

        Args:
            x: Input features, shape [B, T, inputs], for any T >= 1.
            state: State from the previous call, shape [B, state_size]. Zeros at the start of a
                surgery.

        Returns:
            The outputs, shape [stages, B, T, hidden] or, with `gives_logits`, [stages, B, T,
                phases]; and the next state, shape [B, state_size]. The loss is applied to every
                stage, and the last stage is the prediction. A single-stage backbone returns a
                leading dimension of 1.
        """
        raise NotImplementedError
