// An asm statement must spell out each of its registers. SUMS_n names the accumulators of a wgmma of n columns, which
// follow six other operands, and OPERANDS_n binds them to `sums.at`.
#pragma once

#define SUMS_16 "%6, %7, %8, %9, %10, %11, %12, %13"
#define SUMS_32 SUMS_16 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define SUMS_48 SUMS_32 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define SUMS_64 SUMS_48 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define SUMS_80 SUMS_64 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define SUMS_96 SUMS_80 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define SUMS_112 SUMS_96 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define SUMS_128 SUMS_112 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define SUMS_144 SUMS_128 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define SUMS_160 SUMS_144 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define SUMS_176 SUMS_160 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define SUMS_192 SUMS_176 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define SUMS_208 SUMS_192 ", %102, %103, %104, %105, %106, %107, %108, %109"
#define SUMS_224 SUMS_208 ", %110, %111, %112, %113, %114, %115, %116, %117"
#define SUMS_240 SUMS_224 ", %118, %119, %120, %121, %122, %123, %124, %125"
#define SUMS_256 SUMS_240 ", %126, %127, %128, %129, %130, %131, %132, %133"

#define FOUR(e) "+f"(sums.at[e]), "+f"(sums.at[e + 1]), "+f"(sums.at[e + 2]), "+f"(sums.at[e + 3])
#define EIGHT(e) FOUR(e), FOUR(e + 4)
#define OPERANDS_16 EIGHT(0)
#define OPERANDS_32 OPERANDS_16, EIGHT(8)
#define OPERANDS_48 OPERANDS_32, EIGHT(16)
#define OPERANDS_64 OPERANDS_48, EIGHT(24)
#define OPERANDS_80 OPERANDS_64, EIGHT(32)
#define OPERANDS_96 OPERANDS_80, EIGHT(40)
#define OPERANDS_112 OPERANDS_96, EIGHT(48)
#define OPERANDS_128 OPERANDS_112, EIGHT(56)
#define OPERANDS_144 OPERANDS_128, EIGHT(64)
#define OPERANDS_160 OPERANDS_144, EIGHT(72)
#define OPERANDS_176 OPERANDS_160, EIGHT(80)
#define OPERANDS_192 OPERANDS_176, EIGHT(88)
#define OPERANDS_208 OPERANDS_192, EIGHT(96)
#define OPERANDS_224 OPERANDS_208, EIGHT(104)
#define OPERANDS_240 OPERANDS_224, EIGHT(112)
#define OPERANDS_256 OPERANDS_240, EIGHT(120)

#define FOR_EACH_WIDTH(CASE) \
  CASE(16) CASE(32) CASE(48) CASE(64) CASE(80) CASE(96) CASE(112) CASE(128) \
  CASE(144) CASE(160) CASE(176) CASE(192) CASE(208) CASE(224) CASE(240) CASE(256)
