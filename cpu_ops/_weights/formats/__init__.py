"""The weight formats. To add one, write a subclass of `Format` in a file of its own, and list it here."""

from cpu_ops._weights.formats.arrays import ArrayFormat
from cpu_ops._weights.formats.base import Format
from cpu_ops._weights.formats.blocks import BlockFormat, FlatBlockFormat, OwnBlockFormat
from cpu_ops._weights.formats.floating import FloatFormat

# By the number that a pickle holds.
FORMATS: dict[int, type[Format]] = {
    format.number: format for format in (FloatFormat, ArrayFormat, BlockFormat, OwnBlockFormat, FlatBlockFormat)
}
