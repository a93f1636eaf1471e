"""The values that a block can take, and the scales that are worth trying for it."""

import torch
from torch import Tensor

from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.blocks import join_fields

_TABLE_REACH = 256
_SMALLEST_SCALE = 2.0**-24


class Grid:
    """A block's weights are `scale * level + minimum`."""

    def __init__(self, form: BlockFormat) -> None:
        self.form = form
        integers = range(-127, 128) if form.bits == 8 else range(-form.zero_point, 2**form.bits - form.zero_point)
        self._levels = torch.tensor(form.levels or integers, dtype=torch.float32)
        self._ends = float(self._levels[0]), float(self._levels[-1])
        # Uneven levels are integers too, so the nearest one is the same throughout each half of a unit.
        halves = (torch.arange(-_TABLE_REACH, _TABLE_REACH) + 0.5) / 2
        self._integers = torch.bucketize(halves, (self._levels[1:] + self._levels[:-1]) / 2).float()
        self._nearest = self._levels[self._integers.long()]

    def nearest_level(self, steps: Tensor) -> Tensor:
        """Overwrites `steps`."""
        return _look_up(self._nearest, steps) if self.form.levels else steps.round_().clamp_(*self._ends)

    def candidates(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """For blocks `[32, rows]`, scales and minimums `[candidates, rows]`, as float16 will hold them."""
        low, high = values.amin(0), values.amax(0)
        step = 2.0**-self.form.bits
        if self.form.has_minimum:
            cuts = torch.cartesian_prod(*[torch.linspace(-0.3, 0.9, 4) * step] * 2)
            minimums = low + cuts[:, :1] * (high - low)
            scales = (1 - cuts.sum(1, keepdim=True)) * (high - low) / self._ends[1]
        else:
            # The largest weight goes near one end or the other; more often the lower, which reaches further.
            most, fewer = (8, 3) if self.form.bits == 8 else (11, 5)
            peak = torch.where(-low > high, low, high)
            below = (1 + torch.linspace(-2.4, 2.4, most) * step) / self._ends[0]
            above = (1 + torch.linspace(-2.4, 0.8, fewer) * step) / self._ends[1]
            scales = torch.cat([below, above])[:, None] * peak
            minimums = torch.zeros_like(scales)
        scales = scales.half().float()
        return scales.masked_fill_(scales == 0, _SMALLEST_SCALE), minimums.half().float()

    def blocks(self, scales: Tensor, minimums: Tensor, levels: Tensor) -> Tensor:
        """From `[rows, blocks]` twice and `[rows, columns]`, GGML's bytes."""
        integers = _look_up(self._integers, levels) if self.form.levels else levels + self.form.zero_point
        header = torch.stack([scales, minimums][: 1 + self.form.has_minimum], dim=2).flatten(0, 1)
        joined = join_fields(header.numpy(), integers.reshape(len(header), -1).numpy(), self.form)
        return torch.from_numpy(joined).view(len(levels), -1)


def _look_up(table: Tensor, steps: Tensor) -> Tensor:
    places = steps.mul_(2).add_(_TABLE_REACH).clamp_(0, 2 * _TABLE_REACH - 1).to(torch.int32)
    return table.index_select(0, places.view(-1)).view_as(steps)
