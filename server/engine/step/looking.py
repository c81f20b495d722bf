"""Runs the vision tower for the prompts that are about to need it, one tile a step, so that streams go on."""

from collections.abc import Callable, Mapping

from mlx_fill.server.engine.step.admission import Admission
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.engine.vision.reader import ReadImage
from mlx_fill.server.engine.vision.tower import Tower
from mlx_fill.server.values.input import Tile

_TOKENS_PER_SLOT = 64  # The tower may take as long for a slot as the text model does for this many tokens.
_NO_TOWER = "the model's vision weights cannot be loaded. Send the request again: images are now notes."


class Looking:
    def __init__(self, tower: Tower, admission: Admission, announce: Callable[[int], None]) -> None:
        self._tower = tower
        self._admission = admission
        self._announce = announce

    def ready(self, widths: Mapping[Sequence, int]) -> dict[Sequence, int]:
        """The widths of those that can run. A sequence sits out until its segment has all its features."""
        widths = {sequence: self._whole_tiles(sequence, width) for sequence, width in widths.items()}
        lacking = {s: tiles for s, width in widths.items() if (tiles := self._lacking(s, width))}
        for sequence, tiles in list(lacking.items())[:1]:
            with sequence.request.contained():
                self._encode(sequence, tiles[0])
                del tiles[0]
        running = self._admission.running
        return {s: width for s, width in widths.items() if s in running and not lacking.get(s)}

    def _whole_tiles(self, sequence: Sequence, width: int) -> int:
        """Slots that attend to later ones must share their pass, so no cache ever ends among them."""
        start, end = sequence.cache.length, sequence.cache.length + width
        if self._tower.family.looks_ahead != "never":
            for tile in sequence.tiles_ahead(width):
                if end < tile.end:
                    return (tile.start if start < tile.start else tile.end) - start
        return width

    def _lacking(self, sequence: Sequence, width: int) -> list[Tile]:
        needed = [tile for tile in sequence.tiles_ahead(width) if tile not in sequence.features]
        sequence.features |= {tile: rows for tile in needed if (rows := self._tower.known(tile)) is not None}
        return [tile for tile in needed if tile not in sequence.features]

    def _encode(self, sequence: Sequence, tile: Tile) -> None:
        self._announce(_TOKENS_PER_SLOT * len(tile.slots))
        try:
            self._tower.open()
        except Exception as error:  # It would fail again on every turn of this conversation.
            if isinstance(tile.image, ReadImage):
                tile.image.reader.blind = True
            raise RuntimeError(f"{_NO_TOWER} The cause: {error!s:.300}") from error
        self._admission.balance()
        sequence.features[tile] = self._tower.encode(tile)
