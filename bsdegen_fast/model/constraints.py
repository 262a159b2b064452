"""Range constraints for the fields of settings dataclasses, and the function that checks them.

A field declares its range in its annotation, with one of the types below or with `Annotated[int, Field(ge=2)]`. The
types also work inside `tuple[..., ...]` and `... | None`.
"""

from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

# Settings are used in float32 (maximum 3.4e38), which must also hold small multiples of them.
_MAX_VALUE = 10**30

PositiveInt = Annotated[int, Field(gt=0, lt=_MAX_VALUE)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=_MAX_VALUE)]
PositiveFloat = Annotated[float, Field(gt=0, lt=float(_MAX_VALUE))]
NonNegativeFloat = Annotated[float, Field(ge=0, lt=float(_MAX_VALUE))]
Fraction = Annotated[float, Field(ge=0, lt=1)]

_BOUND_PHRASES = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
RANGE_ERROR_TYPES = ("greater_than", "greater_than_equal", "less_than", "less_than_equal", "literal_error")


class _FieldValidator(NamedTuple):
    adapter: TypeAdapter[Any]
    requirement: str  # completes the sentence "<field> must be ..."


def validate_fields(instance: object) -> None:
    """Checks each field of a dataclass whose annotation has a range or a `Literal`. No value is converted.

    Raises:
        ValueError: one line that names the first invalid field and its value.
    """
    for name, validator in _build_validators(instance.__class__).items():  # type: ignore[arg-type]
        value = getattr(instance, name)
        try:
            validator.adapter.validate_python(value, strict=False)
        except ValidationError as error:
            raise ValueError(_format_error(name, value, validator.requirement, error)) from None


def _format_error(name: str, value: object, requirement: str, error: ValidationError) -> str:
    details = error.errors()
    if any(detail["type"] in RANGE_ERROR_TYPES for detail in details):
        return f"{name} must be {requirement}, not {value!r}"
    return f"{name} cannot be {value!r}: {details[0]['msg']}"


@cache
def _build_validators(dataclass_type: type) -> dict[str, _FieldValidator]:
    validators = {}
    for name, annotation in get_type_hints(dataclass_type, include_extras=True).items():
        requirements = list(_describe_constraints(annotation))
        if requirements:
            validators[name] = _FieldValidator(_build_adapter(annotation), " or ".join(requirements))
    return validators


@cache
def _build_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _describe_constraints(annotation: Any) -> Iterator[str]:
    """Yields a phrase for each range and each `Literal` in `annotation`, at any depth."""
    if isinstance(annotation, FieldInfo):
        yield " and ".join(_describe_bounds(annotation))
    elif get_origin(annotation) is Literal:
        yield f"one of {get_args(annotation)}"
    else:
        for argument in get_args(annotation):
            yield from _describe_constraints(argument)


def _describe_bounds(field: FieldInfo) -> Iterator[str]:
    for kind, phrase in _BOUND_PHRASES.items():
        for constraint in field.metadata:
            bound = getattr(constraint, kind, None)
            if kind == "gt" and bound == 0:
                yield "positive"
            elif bound is not None:
                yield f"{phrase} {bound:g}"
