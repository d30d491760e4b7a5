"""The sizes of the pieces in each payload, on which client and service must agree."""

from trl_shared.ring import schema as limits
from trl_shared.ring.schema import PRIORITY_BYTES, WORD, Schema


def most_rows(schema: Schema) -> int:
    """In one batch of an append. So many are one operation, even if the ring is shorter."""
    return -(-limits.PIECE_BYTES // max(1, sum(schema.widths)))


def of_append(schema: Schema, rows: int, has_priorities: object) -> list[int]:
    """The columns, then the priorities."""
    priorities = PRIORITY_BYTES * schema.lane_count if has_priorities else 0
    return [rows * width for width in (*schema.widths, priorities)]


def of_rows(schema: Schema, columns: list[int], rows: int, parts: int = 1) -> list[int]:
    """Some columns, perhaps that of stream ids too, then the tickets or the generations."""
    widths = [*schema.widths, WORD]
    return [*(rows * (widths[column] // parts) for column in columns), rows * WORD]


def of_update(count: int, has_generations: object) -> list[int]:
    """The cells, their generations and their priorities."""
    return [WORD * count, WORD * count if has_generations else 0, PRIORITY_BYTES * count]
