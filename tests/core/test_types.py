import collections
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedjax_core as fc

DTYPES = ["bool", "int8", "uint32", "int64", "bfloat16", "float32", "complex64", "str", "key<fry>"]
shapes = st.none() | st.lists(st.none() | st.integers(0, 1000), max_size=3)
tensors = st.builds(fc.TensorType, st.sampled_from(DTYPES), shapes)
names = st.none() | st.text(max_size=5) | st.sampled_from(["key", "float32", "mlp/~/linear", "a=b"])


def structs(fields):
    pairs = st.lists(st.tuples(names, fields), max_size=3, unique_by=lambda pair: pair[0] or "")
    return pairs.map(fc.StructType)


elements = st.recursive(tensors, structs, max_leaves=4)
members = st.recursive(elements | elements.map(fc.SequenceType), structs, max_leaves=3)
placed = st.builds(
    fc.FederatedType, members, st.sampled_from([fc.SERVER, fc.CLIENTS]), st.booleans()
)
types = st.recursive(
    members | placed,
    lambda inner: structs(inner) | st.builds(fc.FunctionType, st.none() | inner, inner),
    max_leaves=3,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(types)
@pytest.mark.slow
def test_a_type_survives_its_string(type_):
    assert fc.to_type(str(type_)) == type_
    assert hash(fc.to_type(str(type_))) == hash(type_)
    assert type_.is_equivalent_to(str(type_))


Point = collections.namedtuple("Point", "y x")


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (jnp.float32, "float32"),
        (np.float64, "float64"),
        (int, "int32"),
        (np.dtype("uint8"), "uint8"),
        ((jnp.float32, [2, None]), "float32[2,?]"),
        (jax.ShapeDtypeStruct((3,), jnp.bfloat16), "bfloat16[3]"),
        (jax.random.key_dtype("threefry2x32"), "key<fry>"),
        ({"b": int, "a": float}, "<a=float32,b=int32>"),
        (collections.OrderedDict(b=int, a=float), "<b=int32,a=float32>"),
        (Point(int, float), "<y=int32,x=float32>"),
        (fc.Struct([("b", int), (None, float)]), "<b=int32,float32>"),
        ([("a", "int32"), ("b", "bool*")], "<a=int32,b=bool*>"),
        (("float32", "int32"), "<float32,int32>"),
        ((), "<>"),
        (" < a = float32[ 2, 3 ] , { int32 } @ CLIENTS > ", "<a=float32[2,3],{int32}@CLIENTS>"),
    ],
)
def test_to_type_reads_dtypes_containers_and_strings(spec, text):
    assert str(fc.to_type(spec)) == text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "expected a dtype"),
        ("float33", "expected a dtype"),
        ("float32[2", "expected ',' or ']'"),
        ("float32[-1]", "expected a size"),
        ("<a=int32", "expected ',' or '>'"),
        ("{int32}@SERVER", "expected 'CLIENTS'"),
        ("int32@MOON", "SERVER or CLIENTS"),
        ("int32 int32", "expected the end"),
        ("int32**", "holds tensors"),
    ],
)
def test_a_bad_type_string_says_what_was_expected(text, words):
    with pytest.raises(ValueError, match=words):
        fc.to_type(text)


@pytest.mark.parametrize("opener", "<({")
def test_nesting_past_the_limit_is_refused(opener):
    assert str(fc.to_type("<" * 63 + "int32" + ">" * 63)).count("<") == 63
    with pytest.raises(ValueError, match="at most 64 deep"):
        fc.to_type(opener * 1_000_000)


def test_a_struct_type_gives_its_fields_and_can_be_copied():
    struct = fc.to_type("<a=int32,bool>")
    assert struct.a == struct["a"] == struct[0] == fc.TensorType(jnp.int32)
    assert [str(field) for field in copy.deepcopy(struct)] == ["int32", "bool"]


def test_type_of_narrows_and_places():
    value = {"n": 1, "x": np.zeros(2), "clients": fc.ClientValues(np.zeros((5, 3), np.uint8))}
    assert str(fc.type_of(value)) == "<clients={uint8[3]}@CLIENTS,n=int32,x=float32[2]>"
