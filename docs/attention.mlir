// softmax(scores) @ values
func.func @attend(%scores: tensor<96x128xf32>, %values: tensor<128x32xf32>) -> tensor<96x32xf32> {
  %empty = tensor.empty() : tensor<96x128xf32>
  %weights = linalg.softmax dimension(1) ins(%scores : tensor<96x128xf32>) outs(%empty : tensor<96x128xf32>) -> tensor<96x128xf32>
  %zeros = arith.constant dense<0.0> : tensor<96x32xf32>
  %result = linalg.matmul ins(%weights, %values : tensor<96x128xf32>, tensor<128x32xf32>) outs(%zeros : tensor<96x32xf32>) -> tensor<96x32xf32>
  return %result : tensor<96x32xf32>
}
