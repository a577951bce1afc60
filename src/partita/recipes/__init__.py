"""Recipes: the defaults that belong together."""

from partita.errors import PartitaError
from partita.recipes.adopted import AdoptedRecipe
from partita.recipes.base import Recipe
from partita.recipes.fine_tuned import FineTunedRecipe
from partita.recipes.published import PublishedRecipe
from partita.recipes.residual import ResidualRecipe

RECIPES: dict[str, Recipe] = {
    "residual": ResidualRecipe(),
    "published": PublishedRecipe(),
    "adopted": AdoptedRecipe(),
    "fine-tuned": FineTunedRecipe(),
}


def get_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise PartitaError(f"`recipe` must be one of {', '.join(RECIPES)}; got {name!r}.")
    return RECIPES[name]
