"""Li, Liu and Rehg's model: a distribution of gaze for each time step weights the pooling for the action."""

from collections.abc import Sequence

from torch import Tensor, nn

from mcn.model.network import maps
from mcn.model.network.gaze_heads import GazeDecoder
from mcn.model.network.mcn import ForwardOutput, compute_likelihoods, merge_measured_gaze
from mcn.model.network.recognition import compute_weighted_mean
from mcn.model.spec import WINDOW_FRAMES


class Beholder(nn.Module):
    """`gaze` gives the logits of q(g|x) from the encoder's features, and `block` makes φ(x) from them.

    `step_frames` names the frame that each of the encoder's time steps stands for.
    """

    def __init__(
        self,
        encoder: nn.Module,
        gaze: GazeDecoder,
        block: nn.Module,
        classifier: nn.Module,
        step_frames: Sequence[int],
    ) -> None:
        super().__init__()
        self.encoder, self.gaze, self.block, self.classifier = encoder, gaze, block, classifier
        self.step_frames = list(step_frames)

    def recognize(self, features: Tensor, attention: Tensor, gaze: Tensor, gaze_mask: Tensor) -> Tensor:
        """Returns the logits of p(y|g, x). Measured gaze replaces `attention` where `gaze_mask` is 1."""
        abstract = self.block(features)
        attention = merge_measured_gaze(abstract, attention, gaze, gaze_mask)
        return self.classifier(compute_weighted_mean(abstract, attention))

    def forward(
        self, frames: Tensor, gaze: Tensor, gaze_mask: Tensor, action: Tensor, allowed: Tensor
    ) -> ForwardOutput:
        """The gaze does not depend on the action, so `action` is unused and the three maps are equal."""
        features = self.encoder(frames)
        attention = maps.spatial_softmax(self.gaze(features))
        likelihoods = compute_likelihoods(self.recognize(features, attention, gaze, gaze_mask), allowed)
        gaze_map = maps.interpolate_to_frames(attention, self.step_frames, WINDOW_FRAMES)
        return ForwardOutput(likelihoods, gaze_map, gaze_map.clone(), gaze_map.clone())
