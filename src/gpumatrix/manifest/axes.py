"""A project's own axes: the variables, packages and image that their values bring, and the rules for them."""

from collections.abc import Collection, Mapping
from dataclasses import astuple, replace
from difflib import get_close_matches
from itertools import combinations, product

from gpumatrix.errors import suggest
from gpumatrix.manifest.placeholders import fill, fill_some, used
from gpumatrix.manifest.schema import Invalid
from gpumatrix.manifest.tables import AXES, AxisValue, Image, Manifest, Packages, Suite

PACKAGE_LISTS = ("conda", "pip", "requirements", "install")
IMAGE_TEXTS = ("name", "dockerfile", "context", "target")


def axis_variable(axis: str) -> str:
    """Names the variable that tells a process the axis's value."""
    return f"GPUMATRIX_{axis.upper()}" if axis in AXES else f"GPUMATRIX_AXIS_{axis.upper().replace('-', '_')}"


def _declared_values(manifest: Manifest, axes: Mapping[str, str]) -> dict[str, AxisValue]:
    """Returns what [axes] declares for each axis's value. A value that it does not list brings nothing."""
    return {axis: manifest.axes[axis][value] for axis, value in axes.items() if value in manifest.axes.get(axis, ())}


def axes_env(manifest: Manifest, axes: Mapping[str, str]) -> dict[str, str]:
    return {name: text for value in _declared_values(manifest, axes).values() for name, text in value.env.items()}


def packages_and_image(manifest: Manifest, axes: Mapping[str, str]) -> tuple[Packages, Image]:
    """Returns the project's packages and image, with what these values add to them."""
    packages, image = manifest.environment, manifest.image
    for value in _declared_values(manifest, axes).values():
        packages, image = _with_packages(packages, value.environment), with_image(image, value.image)
    return _filled_packages(packages, axes), _filled_image(image, axes)


def in_environment(manifest: Manifest, axes: Collection[str]) -> set[str]:
    """Returns those of the project's own axes on which the packages or the image depend."""
    names = used(astuple(manifest.environment), astuple(manifest.image))
    for axis in axes:
        for value in manifest.axes.get(axis, {}).values():
            if (value.environment, value.image) != (Packages(), Image()):
                names |= {axis, *used(astuple(value.environment), astuple(value.image))}
    return names.intersection(axes)


def with_image(image: Image, other: Image) -> Image:
    if other.name or other.dockerfile:
        return other
    arguments = image.build_args | other.build_args
    return replace(
        image, context=other.context or image.context, target=other.target or image.target, build_args=arguments
    )


def with_one_image(manifest: Manifest, name: str) -> Manifest:
    """Puts one image in place of the project's, and of those that its axes bring."""
    axes = {
        axis: {value: replace(each, image=Image()) for value, each in values.items()}
        for axis, values in manifest.axes.items()
    }
    return replace(manifest, image=Image(name=name), axes=axes)


def _with_packages(packages: Packages, more: Packages) -> Packages:
    lists = {key: tuple(dict.fromkeys(getattr(packages, key) + getattr(more, key))) for key in PACKAGE_LISTS}
    return Packages(mpi=more.mpi or packages.mpi, cuda=more.cuda or packages.cuda, **lists)


def _filled_packages(packages: Packages, axes: Mapping[str, str]) -> Packages:
    if not any(getattr(packages, key) for key in PACKAGE_LISTS):
        return packages
    lists = {key: tuple(fill(text, axes) for text in getattr(packages, key)) for key in PACKAGE_LISTS}
    return Packages(mpi=packages.mpi, cuda=packages.cuda, **lists)


def _filled_image(image: Image, axes: Mapping[str, str]) -> Image:
    """Fills the own axes into an image's texts. Any other braces stay, as build arguments may hold them."""
    own = {axis: value for axis, value in axes.items() if axis not in AXES}
    if not own:
        return image
    texts = {key: getattr(image, key) and fill_some(getattr(image, key), own) for key in IMAGE_TEXTS}
    return Image(**texts, build_args={name: fill_some(text, own) for name, text in image.build_args.items()})


def own_axes(manifest: Manifest) -> dict[str, set[str]]:
    """Returns the values of each of the project's own axes, over all suites."""
    found: dict[str, set[str]] = {}
    for suite in manifest.suites.values():
        for axis, values in suite.axes_.items():
            found.setdefault(axis, set()).update(values)
    return found


def check_axes(manifest: Manifest) -> None:
    listed = own_axes(manifest)
    for first, second in combinations(listed, 2):
        if axis_variable(first) == axis_variable(second):
            raise Invalid("suites", f"the axes {first!r} and {second!r} share {axis_variable(first)}; rename one")
    for axis, declared in manifest.axes.items():
        if axis not in listed:
            remedy = suggest(axis, listed) if listed else f"add axes = {{ {axis} = [...] }} to a suite"
            raise Invalid(f"axes.{axis}", f"no suite has this axis; {remedy}")
        _check_spelling(axis, set(declared), listed[axis])
    for name, suite in manifest.suites.items():
        _check_agreement(manifest, suite, f"suites.{name}.axes")


def _check_spelling(axis: str, declared: set[str], listed: set[str]) -> None:
    """Refuses a value that is nearly a declared one, since it would run without what its name promises."""
    unused = {value.lower(): value for value in declared - listed}
    for value in sorted(listed - declared):
        for near in get_close_matches(value.lower(), unused, n=1, cutoff=0.75):
            raise Invalid(
                f"axes.{axis}",
                f"a suite lists {value!r}, and this table has {unused[near]!r}, which no suite lists; "
                f'spell them alike, or add "{value}" = {{}} here',
            )


def _check_agreement(manifest: Manifest, suite: Suite, where: str) -> None:
    """Refuses two values of one session that choose the same thing differently."""
    choices = {
        axis: [(f"{axis} = {value}", _choices(manifest.axes[axis].get(value, AxisValue()))) for value in values]
        for axis, values in suite.axes_.items()
        if axis in manifest.axes
    }
    for ours, theirs in combinations(choices.values(), 2):
        for (first, chosen), (second, other) in product(ours, theirs):
            if differing := [what for what in chosen if what in other and chosen[what] != other[what]]:
                raise Invalid(where, f"{first} and {second} both set {differing[0]}; set it on one axis only")


def _choices(value: AxisValue) -> dict[str, object]:
    image = value.image
    choices: dict[str, object] = {
        "environment.mpi": value.environment.mpi,
        "environment.cuda": value.environment.cuda,
        "the image": image.name or image.dockerfile,
        "image.target": image.target,
        "image.context": image.context,
        **{f"the build argument {name}": text for name, text in image.build_args.items()},
        **{f"the variable {name}": text for name, text in value.env.items()},
    }
    return {what: chosen for what, chosen in choices.items() if chosen is not None}
