"""Finds a recipe by name, and checks its settings."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from mcn.model.errors import InputError

if TYPE_CHECKING:
    from mcn.training.recipes.recipe import Recipe, Settings


# Imported on demand, so that listing the names does not load PyTorch.
RECIPES = {
    "starter": "mcn.training.recipes.temporal.recipe:StarterRecipe",
    "large": "mcn.training.recipes.temporal.large:LargeRecipe",
    "kernel": "mcn.training.recipes.kernel:KernelRecipe",
    "paper": "mcn.training.recipes.paper:PaperRecipe",
    "beholder": "mcn.training.recipes.beholder:BeholderRecipe",
}


def get_recipe_class(name: str) -> "type[Recipe[Any, Any]]":
    if name not in RECIPES:
        raise InputError(f"There is no recipe '{name}'. Choose one of {', '.join(RECIPES)}.")
    return pkgutil.resolve_name(RECIPES[name])


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parses `key=value` or `key=first,second`. The settings' own types convert the text."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, not '{assignment}'.")
        values[key.strip().replace("-", "_")] = value.split(",") if "," in value else value
    return values


def build_settings(name: str, values: Mapping[str, Any]) -> "Settings":
    settings_type = get_recipe_class(name).settings_type
    if unknown := values.keys() - settings_type.model_fields.keys():
        raise InputError(
            f"The {name} recipe has no setting {', '.join(sorted(unknown))}. "
            f"Its settings are {', '.join(settings_type.model_fields)}."
        )
    try:
        return settings_type.model_validate(values)
    except ValidationError as error:
        reasons = "; ".join(
            f"{detail['loc'][0]}={detail['input']}: {detail['msg']}" if detail["loc"] else detail["msg"]
            for detail in error.errors()
        )
        raise InputError(f"The {name} recipe cannot use these settings. {reasons}.") from error
