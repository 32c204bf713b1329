// The `korch` dialect, for tools that load IRDL: `iree-opt --irdl-file=korch.irdl.mlir`.
// `verify.py` checks the same, and what IRDL cannot say.
irdl.dialect @korch {
  // Ways to compute one tensor. The first is the original, and `rules` names the rewrite behind each of the others.
  irdl.operation @either {
    %tensor = irdl.base "!builtin.tensor"
    %array = irdl.base "#builtin.array"
    irdl.operands(original: %tensor, offered: variadic %tensor)
    irdl.results(result: %tensor)
    irdl.attributes {"rules" = %array}
  }

  // Primitives, by `korch.id`, that could run as one kernel, and those among them whose results it would store.
  irdl.operation @candidate {
    %primitives = irdl.base "#builtin.array"
    %outputs = irdl.base "#builtin.array"
    %map = irdl.is "map"
    %reduce = irdl.is "reduce"
    %contract = irdl.is "contract"
    %chain = irdl.is "chain"
    %form = irdl.any_of(%map, %reduce, %contract, %chain)
    %key = irdl.base "#builtin.string"
    irdl.attributes {"primitives" = %primitives, "outputs" = %outputs, "form" = %form, "key" = %key}
  }

  // A chosen kernel: its primitives, which end in `flow.return`, and its implementation.
  irdl.operation @kernel {
    %form = irdl.base "#builtin.string"
    %generator = irdl.base "#builtin.string"
    %config = irdl.base "#builtin.dictionary"
    %latency = irdl.base "#builtin.float"
    %body = irdl.region() with size 1
    %first = irdl.base "!builtin.tensor"
    %other = irdl.base "!builtin.tensor"
    // IRDL gives all values of a variadic one type, so it refuses a kernel whose second and third results differ.
    irdl.results(first: %first, others: variadic %other)
    irdl.regions(body: %body)
    irdl.attributes {"form" = %form, "generator" = %generator, "config" = %config, "latency_us" = %latency}
  }
}
