"""Shapes, types and strides, drawn from a seed."""

import math
import random
import zlib

import torch

from samples import points

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# Either side of the widths of registers, warps and tiles.
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 100, 127, 128, 129, 255]
SIZES += [257, 511, 512, 513, 1023, 1030, 2049, 4097]


class Draw(random.Random):
    """One example's choices. The sizes that it hands out multiply to about `work` at most."""

    def __init__(self, seed, work):
        super().__init__(seed)
        torch.manual_seed(zlib.crc32(seed.encode()))
        self.work = work ** self.uniform(0.4, 1)
        self.dtypes = self.sample(DTYPES, self.choice([1, 1, 1, 2, 4]))
        self.curv = self.choice([1.0, self.uniform(0.2, 4)])

    def chance(self, probability):
        return self.random() < probability

    def sizes(self, *smallest):
        """A size for each lower limit."""
        sizes = list(smallest)
        for k in self.sample(range(len(sizes)), len(sizes)):
            if smallest[k] > 0 or not self.chance(0.04):
                most = self.work / math.prod(max(n, 1) for n in sizes[:k] + sizes[k + 1 :])
                sizes[k] = max(smallest[k], self.choice([n for n in SIZES if n <= most] or [1]))
        return sizes

    def batch(self, most_dimensions=2):
        shape = self.choices(range(4), [1, 8, 12, 8], k=self.randint(0, most_dimensions))
        self.work /= max(1, math.prod(shape))
        return shape

    def part_of(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance(0.6):
            return shape
        return [self.choice([1, n, n]) for n in shape[self.randint(0, len(shape)) :]]

    def strided(self, values, repeatable=0):
        """A view with a random layout. One of the first `repeatable` dimensions may be expanded."""
        if values.dim() == 0 or self.chance(0.4):
            return values
        order = list(range(values.dim()))
        steps, margins = [1] * len(order), [0] * len(order)
        if self.chance(0.4):
            self.shuffle(order)
        steps[self.choice(order)] = self.choice([1, 1, 2, 3])
        margins[self.choice(order)] = self.choice([0, 1, 3])
        # A kernel that reads between the elements finds NaN, or a label out of range.
        storage = values.new_full(
            [values.size(k) * steps[k] + 2 * margins[k] for k in order],
            math.nan if values.is_floating_point() else 99,
        ).permute([order.index(k) for k in range(len(order))])
        places = zip(values.shape, steps, margins, strict=True)
        view = storage[tuple(slice(m, m + n * step, step) for n, step, m in places)].copy_(values)
        if repeatable and values.numel() and self.chance(0.25):
            view = view.narrow(self.randrange(repeatable), 0, 1).expand_as(view)
        return view

    def tensor(self, values, repeatable=0):
        return self.strided(values.to(self.choice(self.dtypes)), repeatable)

    def normal(self, *shape, scale=1.0, repeatable=0):
        return self.tensor(scale * torch.randn(shape, dtype=torch.float64), repeatable)

    def rows(self, kind, lead, dim, repeatable=None):
        """Of a kind in op_table.Op, or "x" for the space components of a point."""
        repeatable = len(lead) if repeatable is None else repeatable
        scale = (dim * self.curv) ** -0.5
        if kind in "px":
            found = points(*lead, dim, radius=1.5, curv=self.curv, dtype=torch.float64)
            return self.tensor(found[..., int(kind == "x") :].contiguous(), repeatable)
        if kind == "b":
            return self.tensor(scale * (torch.rand(*lead, dim).double() - 0.5), repeatable)
        return self.normal(*lead, dim + (kind == "v"), scale=scale / 4, repeatable=repeatable)

    def scalar(self, value):
        if self.chance(0.3):
            return value
        return torch.tensor(value, dtype=self.choice([*self.dtypes, torch.float32, torch.float64]))

    def per_row(self, lead, most=1.0):
        if self.chance(0.4):
            return self.scalar(self.uniform(0, most))
        lead = self.part_of(lead)
        return self.tensor(most * torch.rand(*lead, 1, dtype=torch.float64), len(lead))

    def integers(self, low, high, shape):
        dtype = self.choice([torch.int64, torch.int64, torch.int32, torch.int16])
        return self.strided(torch.randint(low, high, shape, dtype=dtype))
