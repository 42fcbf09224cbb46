"""Small models, and the checks that the tests of the PyTorch bridge share."""

import torch
import torch.nn.functional as F
from torch import nn

from hlprims.torch import optimize


class Net(nn.Module):
    """Runs `forward(self, ...)` over the named parts, whose batch norms get real statistics."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)
        for norm in self.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
                    nn.init.uniform_(tensor, 0.5, 1.5)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def residual_forward(self, x):
    x = self.pool(F.relu(self.stem(x)))
    y = self.norm(self.second(self.first(x).relu_()))
    y += x
    y = self.mean(F.relu(y, inplace=True))
    return self.head(self.drop(y.view(y.size(0), -1)))


def residual():
    return Net(
        residual_forward,
        stem=nn.Conv2d(3, 16, 3, padding=1),
        pool=nn.MaxPool2d(3, 2, ceil_mode=True),
        first=nn.Conv2d(16, 16, 1),
        second=nn.Conv2d(16, 16, 1, bias=False),
        norm=nn.BatchNorm2d(16),
        mean=nn.AdaptiveAvgPool2d(2),
        drop=nn.Dropout(),
        head=nn.Linear(64, 5),
    )


def pointwise(forward, **parts):
    """Most tests share this one kernel."""
    return Net(forward, conv=nn.Conv2d(16, 16, 1), **parts)


def images(batch=2):
    return torch.randn(batch, 3, 12, 12)


def maps(batch=2):
    return torch.randn(batch, 16, 6, 6)


def agree(fast, model, *args, **kwargs):
    with torch.no_grad():
        found, expected = fast(*args, **kwargs), model(*args, **kwargs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    return found


def checked(model, *args):
    fast = optimize(model, args)
    agree(fast, model, *args)
    return fast


def places(fast):
    """Return the report's operations, each with where it runs."""
    header, *rows, _ = fast.report().splitlines()
    first, second, third = (header.index(word) for word in ("operations", "result", "runs on"))
    end = header.index("algorithm")
    return [(row[first:second].strip(), row[third:end].strip()) for row in rows]


def held(fast):
    """Return the plans that a module has, and their kernels."""
    plans = [program for variant in fast._variants for program in variant.programs]
    return plans, {job for jobs in fast._jobs for job in jobs._known.values()}
