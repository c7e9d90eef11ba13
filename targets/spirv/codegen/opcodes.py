"""The opcodes and enumerants that the emitter uses, numbered as in SPIR-V and GLSL.std.450."""

from enum import IntEnum
from types import SimpleNamespace


def _table(text: str) -> SimpleNamespace:
    """Return a namespace of constants from a text in which names and numbers alternate."""
    words = text.split()
    return SimpleNamespace(**dict(zip(words[::2], map(int, words[1::2]), strict=True)))


Op = _table("""
    Extension 10  ExtInstImport 11  ExtInst 12  MemoryModel 14  EntryPoint 15  ExecutionMode 16
    Capability 17  TypeVoid 19  TypeBool 20  TypeInt 21  TypeFloat 22  TypeVector 23  TypeArray 28
    TypeStruct 30  TypePointer 32  TypeFunction 33  ConstantTrue 41  ConstantFalse 42  Constant 43
    TypeRuntimeArray 29  ArrayLength 68  SpecConstantFalse 49
    UMulExtended 151  AtomicLoad 227  AtomicSMax 238
    FunctionParameter 55  FunctionCall 57  ReturnValue 254
    Function 54  FunctionEnd 56  Variable 59  Load 61  Store 62  AccessChain 65  Decorate 71
    MemberDecorate 72  CompositeConstruct 80  CompositeExtract 81
    ConvertFToU 109  ConvertFToS 110  ConvertSToF 111  ConvertUToF 112  UConvert 113  SConvert 114
    FConvert 115  Bitcast 124  SNegate 126  FNegate 127  IAdd 128  FAdd 129  ISub 130  FSub 131
    IMul 132  FMul 133  UDiv 134  SDiv 135  FDiv 136  UMod 137  IsNan 156  IsInf 157
    LogicalEqual 164  LogicalNotEqual 165  LogicalOr 166  LogicalAnd 167  LogicalNot 168  Select 169
    IEqual 170  ULessThan 176  SLessThan 177  ULessThanEqual 178  SLessThanEqual 179  FOrdEqual 180
    FOrdLessThan 184  FOrdLessThanEqual 188  ShiftRightLogical 194  ShiftRightArithmetic 195
    ShiftLeftLogical 196  BitwiseOr 197  BitwiseXor 198  BitwiseAnd 199  Not 200  BitCount 205
    ControlBarrier 224  LoopMerge 246  SelectionMerge 247  Label 248  Branch 249
    BranchConditional 250  Return 253  GroupNonUniformElect 333
    GroupNonUniformIAdd 349  GroupNonUniformFAdd 350  GroupNonUniformIMul 351
    GroupNonUniformFMul 352  GroupNonUniformSMin 353  GroupNonUniformSMax 356
    TypeCooperativeMatrixKHR 4456  CooperativeMatrixLoadKHR 4457  CooperativeMatrixStoreKHR 4458
    CooperativeMatrixMulAddKHR 4459  SDot 4450  UDot 4451  SUDot 4452
""")
Glsl = _table("""
    RoundEven 2  Floor 8  Sqrt 31  UMin 38  Fma 50
    PackHalf2x16 58  UnpackHalf2x16 62  FindUMsb 75
""")
Decoration = _table("""
    SpecId 1  Block 2  BufferBlock 3  ArrayStride 6  BuiltIn 11  Coherent 23  NonWritable 24
    Binding 33  DescriptorSet 34  Offset 35  FPRoundingMode 39  NoContraction 42
""")
BuiltIn = _table("WorkgroupId 26  LocalInvocationId 27  NumSubgroups 38  SubgroupId 40")
StorageClass = _table("""
    Input 1  Uniform 2  Workgroup 4  Function 7  PushConstant 9  StorageBuffer 12
""")
Scope = _table("Device 1  Workgroup 2  Subgroup 3  QueueFamily 5")
Semantics = _table("""
    AcquireRelease 8  UniformMemory 64  WorkgroupMemory 256  MakeAvailable 8192  MakeVisible 16384
""")
NON_PRIVATE_POINTER = 0x20
DIVIDES_EXACTLY = 0
"""The id of our specialization constant: whether the driver rounds ``/`` and ``sqrt`` correctly."""


class Capability(IntEnum):
    """The optional parts of SPIR-V that a module may declare that it uses."""

    Shader = 1
    Float16 = 9
    Float64 = 10
    Int64 = 11
    Int8 = 39
    GroupNonUniform = 61
    GroupNonUniformArithmetic = 63
    StorageBuffer16BitAccess = 4433
    StorageBuffer8BitAccess = 4448
    SignedZeroInfNanPreserve = 4466
    RoundingModeRTE = 4467
    VulkanMemoryModel = 5345
    DotProductPacked = 6018
    DotProduct = 6019
    CooperativeMatrixKHR = 6022


EXTENSIONS = {
    Capability.StorageBuffer16BitAccess: ("SPV_KHR_16bit_storage", (1, 3)),
    Capability.StorageBuffer8BitAccess: ("SPV_KHR_8bit_storage", (1, 5)),
    Capability.SignedZeroInfNanPreserve: ("SPV_KHR_float_controls", (1, 4)),
    Capability.RoundingModeRTE: ("SPV_KHR_float_controls", (1, 4)),
    Capability.VulkanMemoryModel: ("SPV_KHR_vulkan_memory_model", (1, 5)),
    Capability.DotProduct: ("SPV_KHR_integer_dot_product", (1, 6)),
    Capability.CooperativeMatrixKHR: ("SPV_KHR_cooperative_matrix", (2, 0)),
}
"""The extension that a module must declare for a capability, and the version that has it anyway."""
STORAGE_CLASS_EXTENSION = "SPV_KHR_storage_buffer_storage_class"
FEATURES = {
    Capability.Float16: "float16",
    Capability.Float64: "float64",
    Capability.Int64: "int64",
    Capability.Int8: "int8",
    Capability.GroupNonUniformArithmetic: "subgroup_arithmetic",
    Capability.StorageBuffer16BitAccess: "storage_16bit",
    Capability.StorageBuffer8BitAccess: "storage_8bit",
    Capability.SignedZeroInfNanPreserve: "inf_nan_preserve",
    Capability.RoundingModeRTE: "round_to_nearest",
    Capability.DotProduct: "integer_dot_product",
    Capability.CooperativeMatrixKHR: "cooperative_matrix",
}
"""The feature of a profile that each capability needs."""
