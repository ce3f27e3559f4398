"""A graph as JSON. Leaves are numbered in order: the parameters', then each step's.

A computation has `name`, `parameters`, `steps`, `result`, `functions` and a table of `types`. A
step has an `op`, the intrinsic's `name`, the messages of its `checks`, its `arguments` and its
`type`. The ops are `constant`, `move`, `client_ids`, `local`, `collect`, `sum`, `mean`, `extremum`,
`fold`, `secure_sum` and `secure_modular_sum`. The function that draws fresh entropy is stored by
name, as `"built_in": "fresh_key"`.
"""

from typing import Any

from .._language import _folds as folds
from .._language import _nodes as nodes
from .._language._aggregations import _fresh_key
from .._language._graph import Graph, all_steps, input_vars
from .._language._local import LocalFunction
from .._language._nodes import Node, Op, Ref, Var
from .._types._analysis import count_leaves
from .._types._types import StructType
from .._util._text import printable
from .._values._sequence import Sequence
from .._xla._symbols import Symbols
from ._archive import Json, Reader, Writer
from ._data_format import TypeReader, TypeWriter, read_value, write_value
from ._exporting import Lazy, write_function
from ._programs import StoredFunction, to_rows

# The names on the left are part of the format.
_OPS: dict[str, Any] = {
    "constant": nodes.Constant,
    "move": nodes.Move,
    "client_ids": nodes.ClientIds,
    "local": nodes.Local,
    "collect": nodes.Collect,
    "sum": folds.Sum,
    "mean": folds.Mean,
    "extremum": folds.Extremum,
    "fold": folds.UserFold,
    "secure_sum": folds.SecureSum,
    "secure_modular_sum": folds.SecureModularSum,
}
_KINDS = {cls: kind for kind, cls in _OPS.items()}
# Callbacks into Python cannot be exported, so the library's own are stored by name.
_BUILT_IN = {"fresh_key": _fresh_key}


class GraphWriter:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._type, self._symbols = writer, TypeWriter(), Symbols()
        self._numbers: dict[Var, int] = {}
        self._lazy: dict[Var, Lazy | None] = {}
        self._functions: list[Json] = []
        self._reusable: dict[LocalFunction, int] = {}

    def write(self, graph: Graph) -> Json:
        all_steps(graph)  # Refuses a graph that captured another's values.
        self._number(input_vars(graph))
        parameters = [[name, self._type(ref.type)] for name, ref in graph._parameters.items()]
        steps = [self._step(node) for node in graph.nodes]
        return {
            "name": graph._name,
            "parameters": parameters,
            "steps": steps,
            "result": self._ref(graph._result),
            "functions": self._functions,
            "types": self._type.table,
        }

    def _number(self, variables: list[Var]) -> None:
        for var in variables:
            self._numbers[var] = len(self._numbers)

    def _ref(self, ref: Ref) -> Json:
        return {"type": self._type(ref.type), "leaves": [self._numbers[var] for var in ref.vars]}

    def _step(self, node: Node) -> Json:
        op = node._op
        step = {
            "op": _KINDS[type(op)],
            "name": op.name,
            "checks": op.checks,
            "arguments": [self._ref(argument) for argument in node._arguments],
            "type": self._type(node._result.type),
        }
        self._number(list(node._result.vars))
        return step | self._details(node, op)

    def _details(self, node: Node, op: Op) -> Json:
        forms = [self._lazy.get(var) for var in node._inputs]
        if isinstance(op, nodes.Constant):
            leaves = [to_rows(x, op.name) if isinstance(x, Sequence) else x for x in op.leaves]
            return {"leaves": [write_value(leaf, self._writer) for leaf in leaves]}
        if isinstance(op, nodes.Move):
            self._lazy.update(zip(node._outputs, forms, strict=True))
            return {"sent": op.is_sent}
        if isinstance(op, nodes.Local):
            function, results = self._function(op.function, forms)
            self._lazy.update(zip(node._outputs, results, strict=False))
            downloaded = None if op.downloaded is None else self._type(op.downloaded)
            return {"function": function, "downloaded": downloaded}
        if isinstance(op, folds.UserFold):
            size = len(node._arguments[0].vars)
            member, state = forms[:size], forms[size:]
            merge = None if op.merge is None else self._function(op.merge, state + state)[0]
            return {"accumulate": self._function(op.accumulate, state + member)[0], "merge": merge}
        return {"weighted": op.weighted} if isinstance(op, folds.Mean) else {}

    def _function(
        self, function: LocalFunction, arguments: list[Lazy | None]
    ) -> tuple[int, list[Lazy | None]]:
        """The function's number, and the forms of the lazy leaves of its result, if any."""
        if function in self._reusable and not any(arguments):
            return self._reusable[function], []
        built_in = next((name for name, f in _BUILT_IN.items() if f is function.function), None)
        results: list[Lazy | None] = []
        if built_in is None:
            code, results = write_function(function, arguments, self._symbols, self._writer)
        else:
            code = {"built_in": built_in}
        if not any(arguments + results):
            self._reusable[function] = len(self._functions)
        parameters, result = self._type(function.parameters), self._type(function.result_type)
        signature = {"name": function.name, "parameters": parameters, "result": result}
        self._functions.append(signature | code)
        return len(self._functions) - 1, results


class GraphReader:
    def __init__(self, spec: Json, reader: Reader) -> None:
        self._spec, self._reader = spec, reader
        self._types = TypeReader(spec["types"], reader)
        self._functions = [self._function(function) for function in spec["functions"]]
        self._vars: list[Var] = []

    def read(self) -> Graph:
        born = next(nodes.serial_numbers)
        parameters = {
            name: self._add(nodes.Parameter(name), [], type_)
            for name, type_ in self._spec["parameters"]
        }
        for step in self._spec["steps"]:
            checks = tuple("\n".join(map(printable, text.split("\n"))) for text in step["checks"])
            op = _OPS[step["op"]](printable(step["name"]), *self._details(step), checks=checks)
            self._add(op, [self._ref(argument) for argument in step["arguments"]], step["type"])
        return Graph(
            printable(self._spec["name"]), parameters, self._ref(self._spec["result"]), born
        )

    def _add(self, op: Op, arguments: list[Ref], type_: int) -> Ref:
        result = Node(op, arguments, self._types[type_])._result
        self._vars += result.vars
        return result

    def _ref(self, spec: Json) -> Ref:
        ref = Ref(self._types[spec["type"]], tuple(self._vars[i] for i in spec["leaves"]))
        if len(ref.vars) != count_leaves(ref.type):
            raise ValueError(f"a value of type {ref.type} has {len(ref.vars)} leaves")
        return ref

    def _details(self, step: Json) -> list[Any]:
        match step["op"]:
            case "constant":
                return [[read_value(leaf, self._reader) for leaf in step["leaves"]]]
            case "move":
                return [step["sent"]]
            case "mean":
                return [step["weighted"]]
            case "local":
                downloaded = None if step["downloaded"] is None else self._types[step["downloaded"]]
                return [self._functions[step["function"]], downloaded]
            case "fold":
                merge = None if step["merge"] is None else self._functions[step["merge"]]
                return [self._functions[step["accumulate"]], merge]
        return []

    def _function(self, spec: Json) -> LocalFunction:
        parameters, result = self._types[spec["parameters"]], self._types[spec["result"]]
        assert isinstance(parameters, StructType)
        spec = spec | {"name": printable(spec["name"])}
        function: Any
        if "built_in" in spec:
            function = _BUILT_IN[spec["built_in"]]
        else:
            function = StoredFunction(spec, parameters, result, self._reader)
        return LocalFunction(function, parameters, spec["name"], result)
