"""The third phase: remove work without changing results, other than by rounding.

Every pass needs core operators in canonical form, and keeps them so.

sink_transposes          Cancels the Transposes of a channels-last export.
merge_views              Merges chains of Reshape, Transpose and Slice.
merge_duplicates         Eliminates common subexpressions.
merge_activations        Turns the nodes that spell out GELU or hard swish into one.
fold_pads                Folds a Pad into a convolution or pool.
merge_grouped_convs      Turns one convolution per group into a grouped convolution.
fold_scales              Folds batch normalization and other scales into weights.
sink_attention_scales    Moves the scales of queries and keys to their product.
fold_focus               Folds YOLO's Focus stem into its convolution.
hoist_conv_above_pool    Moves a pointwise convolution before an AveragePool.
split_conv_at_resize     Mixes the upsampled parts of a Concat before they are upsampled.
hoist_conv_above_resize  Moves a convolution's multiplications before an upsampling Resize.
merge_linear_layers      Merges two linear layers in a row.
hoist_activations        Moves an activation on tokens back to the convolution that made them.
merge_token_moves        Turns the copies for Swin's shifted windows into one Gather.
chain_concats            Lets each Concat of a dense block extend the one before it.

`tokens` has the conditions that the passes for transformers share.
"""
