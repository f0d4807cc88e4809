"""Templates, schedules, augmentation and the plan of `auto` for images."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import final

from dubito.architecture import Architecture
from dubito.config import AUGMENTATIONS
from dubito.data.encoded import EncodedImages
from dubito.data.targets import Labels
from dubito.fitting.plan import Candidate, Plan, SearchPlan
from dubito.fitting.recipes import templates
from dubito.fitting.recipes.defaults import DRAWS, PUBLISHED_ACTIVATIONS, PUBLISHED_WIDTHS, Defaults
from dubito.fitting.recipes.order import Order
from dubito.fitting.symmetry import is_mirror_symmetric
from dubito.fitting.training import Schedule
from dubito.nn.augmentation import Augmentation
from dubito.nn.objectives import TrainingLoss
from dubito.search.cost import multiply_adds
from dubito.search.searcher import SearchSettings
from dubito.search.space import SearchSpace

_PUBLISHED_RESNET_WIDTHS = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5)
_KERNELS = (1, 3, 5)
_LARGE_MAP = 24  # pixels a side; on smaller maps a wide kernel is mostly cost
_LENET_SIDE = 40  # small grey images get LeNet
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 40, 500, 3600  # at the standard effort
_SEARCH_SHARE, _VAE_SHARE = 0.12, 0.15  # of those steps, at half the batch size
_COST_BOUNDS = {"nas": 1.5, "auto": 1.1}  # times the template's multiply-adds
_LEAST_COST = 0.85  # in `auto`, likewise
_TINY_OUTLIER_WEIGHT = 0.02  # more makes so small a network give up on hard images of its own
_SEARCHED = ("lenet", "resnet")


@final
class ImageDefaults(Defaults):
    def __init__(self, order: Order, images: EncodedImages) -> None:
        super().__init__(order)
        self.images = images
        height, width, self.colours = images.shape
        self.side = max(height, width)
        default = "lenet" if self.colours == 1 and self.side <= _LENET_SIDE else "resnet"
        searches = order.options.method in _COST_BOUNDS
        self.name = order.template(default, _SEARCHED if searches else (*_SEARCHED, "resnet50"))

    @property
    def batch_size(self) -> int:
        return 128 if self.rows >= 5_000 else 64

    def chain(self) -> Architecture:
        return templates.chain_template(self.name, self.side)

    def depth(self) -> Architecture:
        return templates.depth_template(self.name, self.side, self.order.get("max_depth", None))

    def schedule(self, template: Architecture, loss: TrainingLoss) -> Schedule:
        # That template costs under half of the paper's, and spends the rest on more steps.
        is_tiny = (template.family, self.name) == ("joint", "lenet")
        steps = self.steps(self._steps_within(2 * _MOST_STEPS if is_tiny else _MOST_STEPS))
        return Schedule(
            steps=steps,
            batch_size=self.batch_size,
            learning_rate=4e-3,
            weight_decay=0.1,
            muon_boost=6.0,
            loss=replace(loss, augmentation=self._augmentation),
            patience=max(500, steps // 2),  # validation stalls until the rate declines
            check_growth=1.25,
            favours_last=True,
        )

    def search(self, template: Architecture, bayesian_layers: tuple[int, ...]) -> SearchPlan:
        widths: tuple[float, ...] = (
            PUBLISHED_WIDTHS if self.name == "lenet" else _PUBLISHED_RESNET_WIDTHS
        )
        if not self.order.as_published:  # wider layers would be stored but hardly ever affordable
            widths = widths[:4]
        return self._search(template, widths, PUBLISHED_ACTIVATIONS, _KERNELS, bayesian_layers)

    def auto(self) -> Plan:
        order, depth = self.order, 1 if self.name == "lenet" else 2
        template = templates.joint_template(self.name, self.side, order.get("max_depth", depth))
        template = replace(template, noise=order.get("noise", "input"))
        loss = TrainingLoss(kl_weight=order.get("kl_weight", 0.05), emphasis=0.5)
        against_outliers = _TINY_OUTLIER_WEIGHT if self.name == "lenet" else loss.outlier_weight
        loss = replace(loss, outlier_weight=order.get("outlier_weight", against_outliers))
        schedule = self.as_ordered(self.schedule(template, loss))
        schedule = replace(schedule, depth_prior=order.get("depth_prior", "uniform"))
        tail = order.bayesian_layers(range(1, 3))
        # ONNX Runtime cannot fuse SiLU into a convolution, which slows a tiny network by a seventh.
        activations = ("relu", "leaky_relu" if self.name == "lenet" else "silu")
        draws = order.get("draws", DRAWS)
        search = self._search(template, (0.75, 1.0, 1.5), activations, (3, 5), tail, draws)
        if order.options.config.widths is None and not order.as_published:
            search = replace(search, space=replace(search.space, least_cost=_LEAST_COST))
        if order.options.config.kernels is None:
            large = self._layers_on_large_maps(template)
            search = replace(search, space=replace(search.space, kernel_layers=large))
        search = replace(
            search, beta=order.get("beta", 2.0), train_against_outliers=loss.outlier_weight > 0
        )
        return Plan(
            candidates=(Candidate(template, schedule),),
            search=search,
            prune=order.get("prune", "mode"),
            draws=draws,
        )

    def _steps_within(self, most: int) -> float:
        return min(max(_EPOCHS * self.rows / self.batch_size, _FEWEST_STEPS), most)

    def _layers_on_large_maps(self, template: Architecture) -> int:
        strides = (layer.stride for layer in template.hidden if layer.kernel)
        sides = accumulate(strides, lambda side, stride: -(-side // stride), initial=self.side)
        return sum(side >= _LARGE_MAP for side in sides)

    @cached_property
    def _augmentation(self) -> Augmentation:
        asked, data = self.order.options.augment, self.order.data
        if not isinstance(asked, str):
            return Augmentation(tuple(asked))
        # A measured quantity may well be a position, a size or a brightness.
        if asked == "none" or not isinstance(data.target, Labels):
            return Augmentation()
        # Where mirroring is safe it gives more than warping, which blurs fine texture.
        mirror = is_mirror_symmetric(self.images, data.targets)
        left_out = ("rotate", "zoom") if mirror else ("flip",)
        return Augmentation(tuple(name for name in AUGMENTATIONS if name not in left_out))

    def _search(
        self,
        template: Architecture,
        widths: tuple[float, ...],
        activations: tuple[str, ...],
        kernels: tuple[int, ...],
        bayesian_layers: tuple[int, ...],
        draws: int = 1,  # that count against the bound on cost
    ) -> SearchPlan:
        order, cost = self.order, partial(multiply_adds, shape=self.images.shape, draws=draws)
        space = SearchSpace(
            template,
            order.get("widths", widths),
            order.get("activations", activations),
            bayesian_layers,
            order.get("kernels", kernels),
            # A kernel's middle is trained by every path, so a short search favours 1x1.
            may_skip_pixels=order.as_published or order.options.config.kernels is not None,
        )
        batch_size, vae_width = self.batch_size, 32 if self.colours == 1 else 64
        if not order.as_published:
            batch_size, vae_width = batch_size // 2, vae_width // 2
            bound = _COST_BOUNDS[order.options.method] * max(cost(template), cost(space.narrowest))
            space = replace(space, affordable=lambda path: cost(path) <= bound)
        usual = self._steps_within(_MOST_STEPS)
        steps = self.steps(_SEARCH_SHARE * max(usual, _MOST_STEPS / 2))
        settings = SearchSettings(steps=steps, batch_size=batch_size, draws=3)
        plan = self.search_plan(space, settings, _VAE_SHARE * usual, vae_width)
        return replace(plan, time_share=0.15)
