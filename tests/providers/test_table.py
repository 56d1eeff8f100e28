"""The table of providers agrees with the setting, and their ops with the record of their arguments."""

import dataclasses

import pytest

from cpu_ops._providers import PROVIDERS
from cpu_ops._runtime import settings
from cpu_ops._runtime.linear_args import LinearArgs


def test_the_setting_takes_auto_and_the_name_of_each_provider(monkeypatch):
    monkeypatch.setenv("CPU_OPS_PROVIDER", "other")
    with pytest.raises(ValueError, match=f"takes one of: auto, {', '.join(PROVIDERS)}$"):
        settings.provider()


@pytest.mark.parametrize("name", PROVIDERS)
def test_the_linear_op_has_the_names_order_and_defaults_of_the_record(name):
    schema, fields = PROVIDERS[name].linear_op._schema.arguments, dataclasses.fields(LinearArgs)
    assert [formal.name for formal in schema] == [field.name for field in fields]
    required = len(LinearArgs("x", "weight").positional())
    assert [formal.has_default_value() for formal in schema] == [i >= required for i in range(len(fields))]
    assert [formal.default_value for formal in schema[required:]] == [field.default for field in fields[required:]]
