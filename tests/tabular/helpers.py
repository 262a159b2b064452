"""Encodes and decodes test tables."""

import pandas as pd

from bsdegen_fast.data import DataSettings
from bsdegen_fast.data.loading import load_array
from bsdegen_fast.tabular.decoding import to_frame


def encode_columns(columns, like=(), **settings):
    return load_array(pd.DataFrame(columns), None, DataSettings(**settings), like)


def decode_table(table):
    return to_frame(table.values.numpy(), table.schema)


def round_trip_columns(columns, **settings):
    return decode_table(encode_columns(columns, **settings))
