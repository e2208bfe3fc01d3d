defaults:
  - /model/layers/deepsets@_here_
  - _self_

name: marlx_deepsets
