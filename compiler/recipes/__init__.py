"""Recognises what kind of model this is, and so how pictures go in and results come out."""

from compiler.recipes.choose import RECIPE_NAMES, choose_recipe
from compiler.recipes.labels import imagenet_labels

__all__ = ["RECIPE_NAMES", "choose_recipe", "imagenet_labels"]
