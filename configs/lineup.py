"""Which models are served, under which names and with which settings."""

from dataclasses import dataclass

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import ModelTable, Settings

# Outside a model's table, these are about the first model. They would spoil any other.
_OF_THE_FIRST = ("chat_template", "format", "draft_model", "adapter_path")


@dataclass(frozen=True, slots=True)
class ModelOffer:
    """One model that is served."""

    name: str
    source: str  # A Hugging Face id or a folder.
    aliases: tuple[str, ...]
    pinned: bool
    settings: Settings


def lineup(settings: Settings, fallback: str) -> list[ModelOffer]:
    """Those that are named come first, then the other tables. `fallback` is served if there is neither."""
    tables = settings.models
    named = [_table_name(name, tables) for name in (settings.model, *settings.more_models) if name]
    names = list(dict.fromkeys([*named, *tables])) or [fallback]
    offers = [_offer(name, tables.get(name, ModelTable()), settings, name == names[0]) for name in names]
    owners: dict[str, str] = {}
    for offer in offers:
        for name in (offer.name, *offer.aliases):
            if owners.setdefault(name, offer.name) != offer.name:
                raise UserError(f"{name!r} names both {owners[name]} and {offer.name}.")
    return offers


def _table_name(name: str, tables: dict[str, ModelTable]) -> str:
    """A table with an adapter is another model than its base, so the base's name does not select it."""
    matches = (
        key
        for key, table in tables.items()
        if name in table.aliases or (name == table.model and not table.adapter_path)
    )
    return name if name in tables else next(matches, name)


def _offer(name: str, table: ModelTable, settings: Settings, is_first: bool) -> ModelOffer:
    unshared = {} if is_first else {key: Settings.model_fields[key].default for key in _OF_THE_FIRST}
    own = {key: getattr(table, key) for key in table.model_fields_set & Settings.model_fields.keys()}
    source, aliases = table.model or name, table.aliases
    if source != name and _table_name(source, settings.models) == name:
        aliases = (*aliases, source)
    return ModelOffer(name, source, aliases, table.pin, settings.model_copy(update=unshared | own))
