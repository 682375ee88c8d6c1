"""A model's classes, against which its results check the labels and ids that callers ask for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sdk.categories import plain_name
from sdk.errors import InputError
from sdk.forking import no_fork
from sdk.text import quoted

_SUGGESTED = 3
_LISTED = 10


class Classes(NamedTuple):
    # Empty for a model without labels, whose results name classes by their ids.
    names: Sequence[str]
    # None if the model has no labels and its outputs do not show how many classes there are.
    total: int | None

    def check_labels(self, labels: Iterable[str]) -> None:
        for label in labels:
            if label in self.names or self._is_unnamed_class(label):
                continue
            if not self.names:
                raise InputError(
                    f"The model has no label {quoted([label])}: it knows its classes only by "
                    f"number{self._range()}. Filter by class_ids, or compile it with --labels."
                )
            raise InputError(f"The model has no label {quoted([label])}. {self._advice(label)}")

    def check_ids(self, class_ids: Iterable[int]) -> None:
        for class_id in class_ids:
            if not self._has(class_id):
                raise InputError(
                    f"The model has no class {class_id}. Its classes are numbered"
                    f"{self._range() or ' from 0'}{', as in model.labels' * bool(self.names)}."
                )

    def _has(self, class_id: int) -> bool:
        return class_id >= 0 and (self.total is None or class_id < self.total)

    def _is_unnamed_class(self, label: str) -> bool:
        is_id = label.isdecimal() and len(label) < 19 and str(int(label)) == label
        return is_id and int(label) >= len(self.names) and self._has(int(label))

    def _range(self) -> str:
        return "" if self.total is None else f" from 0 to {self.total - 1}"

    def _advice(self, label: str) -> str:
        with no_fork:
            import difflib

        # ImageNet's labels list synonyms, as in "tabby, tabby cat".
        spellings: dict[str, list[str]] = {}
        for name in self.names:
            for spelling in (name, *name.split(",")):
                spellings.setdefault(plain_name(spelling), []).append(name)
        wanted = plain_name(label)
        close = [wanted] if wanted in spellings else difflib.get_close_matches(wanted, spellings)
        close += [spelling for spelling in spellings if not close and wanted and wanted in spelling]
        nearest = list(dict.fromkeys(name for spelling in close for name in spellings[spelling]))
        if nearest:
            return f"Did you mean {' or '.join(quoted([name]) for name in nearest[:_SUGGESTED])}?"
        if len(self.names) <= _LISTED:
            return f"Its labels are {quoted(self.names)}."
        (best,) = difflib.get_close_matches(wanted, spellings, n=1, cutoff=0)
        return f"The nearest is {quoted(spellings[best][:1])}; model.labels lists them all."
