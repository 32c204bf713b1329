// RUN: %opt --korch-fission --korch-rewrite=rules=concat,in-a-row,divide --mlir-elide-elementsattrs-if-larger=4 | filecheck %s

func.func @concat(%p: tensor<4x2xf32>, %q: tensor<4x3xf32>) -> tensor<4x6xf32> {
  %c = tensor.concat dim(1) %p, %q : (tensor<4x2xf32>, tensor<4x3xf32>) -> tensor<4x5xf32>
  %w = arith.constant dense_resource<w> : tensor<5x6xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.matmul ins(%c, %w : tensor<4x5xf32>, tensor<5x6xf32>)
      outs(%y_init : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @concat
// CHECK: ins(%arg0{{.*}}korch.kind = "linear"
// CHECK: ins(%arg1{{.*}}korch.kind = "linear"
// CHECK: "korch.either"{{.*}}rules = ["concat"]

// -----

func.func @concat_of_rows(%p: tensor<2x5xf32>, %q: tensor<2x5xf32>) -> tensor<4x6xf32> {
  %c = tensor.concat dim(0) %p, %q : (tensor<2x5xf32>, tensor<2x5xf32>) -> tensor<4x5xf32>
  %w = arith.constant dense_resource<w> : tensor<5x6xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.matmul ins(%c, %w : tensor<4x5xf32>, tensor<5x6xf32>)
      outs(%y_init : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @concat_of_rows
// CHECK-NOT: korch.either
// CHECK: return

// -----

func.func @in_a_row(%x: tensor<4x8xf32>) -> tensor<4x6xf32> {
  %v = arith.constant dense_resource<v> : tensor<8x16xf32>
  %w = arith.constant dense_resource<w> : tensor<16x6xf32>
  %h_start = arith.constant 0.0 : f32
  %h_empty = tensor.empty() : tensor<4x16xf32>
  %h_init = linalg.fill ins(%h_start : f32) outs(%h_empty : tensor<4x16xf32>) -> tensor<4x16xf32>
  %h = linalg.matmul ins(%x, %v : tensor<4x8xf32>, tensor<8x16xf32>)
      outs(%h_init : tensor<4x16xf32>) -> tensor<4x16xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.matmul ins(%h, %w : tensor<4x16xf32>, tensor<16x6xf32>)
      outs(%y_init : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @in_a_row
// CHECK: outs({{.*}} : tensor<8x6xf32>)
// CHECK: "korch.either"{{.*}}rules = ["in-a-row"]

// -----

// Merging the factors of a low-rank matrix would add work.
func.func @low_rank(%x: tensor<4x16xf32>) -> tensor<4x16xf32> {
  %v = arith.constant dense_resource<v> : tensor<16x2xf32>
  %w = arith.constant dense_resource<w> : tensor<2x16xf32>
  %h_start = arith.constant 0.0 : f32
  %h_empty = tensor.empty() : tensor<4x2xf32>
  %h_init = linalg.fill ins(%h_start : f32) outs(%h_empty : tensor<4x2xf32>) -> tensor<4x2xf32>
  %h = linalg.matmul ins(%x, %v : tensor<4x16xf32>, tensor<16x2xf32>)
      outs(%h_init : tensor<4x2xf32>) -> tensor<4x2xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x16xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x16xf32>) -> tensor<4x16xf32>
  %y = linalg.matmul ins(%h, %w : tensor<4x2xf32>, tensor<2x16xf32>)
      outs(%y_init : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
// CHECK-LABEL: @low_rank
// CHECK-NOT: korch.either
// CHECK: return

// -----

func.func @divide(%x: tensor<4x8xf32>, %v: tensor<8x6xf32>) -> tensor<4x6xf32> {
  %s_init = tensor.empty() : tensor<4x8xf32>
  %s = linalg.softmax dimension(1) ins(%x : tensor<4x8xf32>) outs(%s_init : tensor<4x8xf32>) -> tensor<4x8xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.matmul ins(%s, %v : tensor<4x8xf32>, tensor<8x6xf32>)
      outs(%y_init : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @divide
// CHECK: arith.divf
// CHECK: arith.divf
// CHECK: "korch.either"{{.*}}rules = ["divide"]

// -----

// Undivided values of any size could overflow the sum.
func.func @divide_unbounded(%x: tensor<4x8xf32>, %d: tensor<4xf32>, %v: tensor<8x6xf32>) -> tensor<4x6xf32> {
  %s_init = tensor.empty() : tensor<4x8xf32>
  %s = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x, %d : tensor<4x8xf32>, tensor<4xf32>) outs(%s_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %r = arith.divf %a, %b : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.matmul ins(%s, %v : tensor<4x8xf32>, tensor<8x6xf32>)
      outs(%y_init : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @divide_unbounded
// CHECK-NOT: korch.either
// CHECK: return
