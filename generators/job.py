"""A job: all that decides one kernel's code."""

from dataclasses import dataclass, field, replace

from hlprims.problems.caching import cached_property
from hlprims.problems.fusion import Fusion, prefixed
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.schedules.custom import CustomNest
from hlprims.schedules.fusion.knobs import FusionSchedule
from hlprims.schedules.knobs import Knobs
from hlprims.schedules.targets import Target


@dataclass(frozen=True)
class Job:
    problem: Problem
    """In canonical form."""
    knobs: Knobs
    """Their class names the algorithm and the loop nest."""
    target: Target
    custom: CustomNest | None = None
    """A user's loop nest, in place of the algorithm's."""
    digest: str = ""
    """For a primitive from outside hlprims, a digest of the code that defines it."""
    pitches: tuple[tuple[str, int], ...] = ()
    """The channels-last tensors that are some of a wider one's channels, with how many it has."""
    origin: str = field(default="given", repr=False, compare=False)
    """Where the knobs came from, for people to read."""
    tuned: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "problem", self.target.as_run(self.problem))

    def __str__(self) -> str:
        return (
            f"{type(self.problem).__name__} {self.problem}, {self.algorithm} for {self.target.name}"
        )

    @property
    def algorithm(self) -> str:
        return self.knobs.algorithm

    @property
    def schedule(self) -> str:
        return f"{self.custom.name} with {self.knobs}" if self.custom else str(self.knobs)

    @cached_property
    def packings(self) -> dict[str, "Job"]:
        packings = self.knobs.packings(self.problem, self.target).items()
        return {name: Job(*parts, self.target, digest=self.digest) for name, parts in packings}

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The kernel's inputs: the problem's, with the packed ones in their packed form."""
        return tuple(
            replace(self.packings[t.name].outputs[0], name=t.name, packed=True)
            if t.name in self.packings
            else t
            for t in self.problem.inputs
        )

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.problem.outputs

    def stored(self, tensor: Tensor) -> Tensor:
        """Return an argument with the strides that it has. Only its buffer needs to know them."""
        pitch = dict(self.pitches).get(tensor.name)
        return tensor.with_pitch(pitch) if pitch else tensor

    def nominal(self) -> "Job":
        """Return the job that is compiled, which is the same for all sizes of the dynamic axes."""
        return replace(self, problem=self.problem.nominal())

    def resized(self, problem: Problem) -> "Job":
        """Return the job at other run-time sizes. Packings that have none stay as they are."""
        job = replace(self, problem=problem.canonical())
        if not any(packing.problem.dynamic for packing in self.packings.values()):
            vars(job)["packings"] = self.packings
        return job

    def with_packings(self) -> list["Job"]:
        """Return every job that a call needs, in the order in which they run."""
        return [*self.packings.values(), self]


@dataclass(frozen=True)
class FusedJob(Job):
    """Its own knobs and function only place the layers, each of which is a job."""

    problem: Fusion
    layers: tuple[Job, ...] = ()
    """In nominal form."""

    @property
    def schedule(self) -> str:
        assert isinstance(self.knobs, FusionSchedule)
        own = [job.knobs for job in self.layers]
        whole = 0 if self.custom else self.knobs.whole_layers(self.problem, own)
        layers = (job.schedule + " whole" * (i < whole) for i, job in enumerate(self.layers))
        return f"{super().schedule} around {' and '.join(layers)}"

    @cached_property
    def packings(self) -> dict[str, Job]:
        found: dict[str, Job] = {}
        for index, (job, problem) in enumerate(
            zip(self.layers, self.problem.problems, strict=True)
        ):
            own = replace(job, problem=problem).packings
            if index and problem.inputs[0].name in own:
                raise ValueError(f"layer {index + 1} packs its first input, and cannot be fused")
            found |= {prefixed(index, name): packing for name, packing in own.items()}
        return found
