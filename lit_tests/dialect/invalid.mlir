// RUN: korch-opt %s --split-input-file --verify-diagnostics

func.func @either(%x: tensor<4xf32>) {
  %p = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%x : tensor<4xf32>) attrs = {korch.id = 0} {
  ^bb0(%old: f32):
    linalg.yield %old : f32
  } -> tensor<4xf32>
  %q = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%x : tensor<4xf32>) attrs = {korch.id = 1} {
  ^bb0(%old: f32):
    linalg.yield %old : f32
  } -> tensor<4xf32>
  // expected-error @below {{needs two or more operands}}
  "korch.either"(%p) {rules = []} : (tensor<4xf32>) -> tensor<4xf32>
  // expected-error @below {{needs operands of its result's type}}
  "korch.either"(%p, %q) {rules = ["r"]} : (tensor<4xf32>, tensor<4xf32>) -> tensor<5xf32>
  // expected-error @below {{needs 'rules', an array of strings}}
  "korch.either"(%p, %q) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  // expected-error @below {{needs one of 'rules' for each operand after the first}}
  "korch.either"(%p, %q) {rules = []} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  // expected-error @below {{operand #0 is no primitive of its block}}
  "korch.either"(%x, %q) {rules = ["r"]} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  // expected-error @below {{operand #0 has another use}}
  "korch.either"(%p, %q) {rules = ["r"]} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @candidate(%x: tensor<4xf32>) {
  %p = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%x : tensor<4xf32>) attrs = {korch.id = 0} {
  ^bb0(%old: f32):
    linalg.yield %old : f32
  } -> tensor<4xf32>
  %q = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%x : tensor<4xf32>) attrs = {korch.id = 1} {
  ^bb0(%old: f32):
    linalg.yield %old : f32
  } -> tensor<4xf32>
  "korch.candidate"() {primitives = [0, 1], outputs = [1], form = "map", key = "k"} : () -> ()
  // expected-error @below {{names primitive 7, which its block does not have}}
  "korch.candidate"() {primitives = [0, 7], outputs = [7], form = "map", key = "k"} : () -> ()
  // expected-error @below {{needs one or more 'primitives', each once}}
  "korch.candidate"() {primitives = [0, 0], outputs = [0], form = "map", key = "k"} : () -> ()
  // expected-error @below {{needs 'primitives', an array of integers}}
  "korch.candidate"() {primitives = ["p"], outputs = [0], form = "map", key = "k"} : () -> ()
  // expected-error @below {{has 'outputs' that are not among its 'primitives'}}
  "korch.candidate"() {primitives = [0], outputs = [1], form = "map", key = "k"} : () -> ()
  // expected-error @below {{needs its last primitive among its 'outputs'}}
  "korch.candidate"() {primitives = [0, 1], outputs = [0], form = "map", key = "k"} : () -> ()
  // expected-error @below {{has form 'scan'}}
  "korch.candidate"() {primitives = [0], outputs = [0], form = "scan", key = "k"} : () -> ()
  // expected-error @below {{needs 'key', a string}}
  "korch.candidate"() {primitives = [0], outputs = [0], form = "map"} : () -> ()
  return
}

// -----

func.func @kernel(%x: tensor<4xf32>) {
  // expected-error @below {{needs 'config', a dictionary of integers}}
  "korch.kernel"() ({
    flow.return %x : tensor<4xf32>
  }) {form = "map", generator = "iree", config = {rows = "many"}, latency_us = 1.0} : () -> tensor<4xf32>
  // expected-error @below {{has a negative 'latency_us'}}
  "korch.kernel"() ({
    flow.return %x : tensor<4xf32>
  }) {form = "map", generator = "iree", config = {}, latency_us = -1.0} : () -> tensor<4xf32>
  // expected-error @below {{must end in 'flow.return'}}
  "korch.kernel"() ({
    "vendor.end"() : () -> ()
  }) {form = "map", generator = "iree", config = {}, latency_us = 1.0} : () -> tensor<4xf32>
  // expected-error @below {{must return values of its results' types}}
  "korch.kernel"() ({
    flow.return %x : tensor<4xf32>
  }) {form = "map", generator = "iree", config = {}, latency_us = 1.0} : () -> tensor<5xf32>
  // expected-error @below {{must return primitives of its own}}
  "korch.kernel"() ({
    flow.return %x : tensor<4xf32>
  }) {form = "map", generator = "iree", config = {}, latency_us = 1.0} : () -> tensor<4xf32>
  // expected-error @below {{holds 'math.exp', which is no primitive}}
  "korch.kernel"() ({
    %p = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
        outs(%x : tensor<4xf32>) attrs = {korch.id = 0} {
    ^bb0(%old: f32):
      linalg.yield %old : f32
    } -> tensor<4xf32>
    %e = math.exp %p : tensor<4xf32>
    flow.return %p : tensor<4xf32>
  }) {form = "map", generator = "iree", config = {}, latency_us = 1.0} : () -> tensor<4xf32>
  return
}

// -----

func.func @others(%x: tensor<4xf32>) {
  %p = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%x : tensor<4xf32>) attrs = {korch.id = 0} {
  ^bb0(%old: f32):
    linalg.yield %old : f32
  } -> tensor<4xf32>
  // expected-error @below {{repeats 'korch.id' 0 of its block}}
  %q = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%x : tensor<4xf32>) attrs = {korch.id = 0} {
  ^bb0(%old: f32):
    linalg.yield %old : f32
  } -> tensor<4xf32>
  // expected-error @below {{has a 'korch.id', but is no 'linalg.generic'}}
  %e = math.exp %x {korch.id = 1} : tensor<4xf32>
  // expected-error @below {{'korch.both' op is not in the korch dialect}}
  "korch.both"() : () -> ()
  return
}
