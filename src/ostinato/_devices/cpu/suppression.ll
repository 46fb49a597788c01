; Greedy non-maximum suppression. A group is one class of one image.
;
; A group's candidates wait in a heap, so one that reaches its limit early never sorts the rest. Each is an int64 with
; its rank in the high word and its box in the low. The boxes that it has kept are a table with five rows: the two low
; edges, the two high edges and the area.

; Writes the image, class and number of each box that is kept, and returns how many there are.
;
; %heap has room for %count + 1 candidates, and each row of %table for %limit + 8 boxes.
define i64 @suppress(ptr %boxes, ptr %scores, i64 %images, i64 %classes, i64 %count, i64 %limit, float %allowed,
                     float %floor, i64 %has_floor, i64 %centred, ptr %heap, ptr %table, ptr %result) nounwind {
entry:
  %groups = mul i64 %images, %classes
  %pitch = add i64 %limit, 8
  %takes_all = icmp eq i64 %has_floor, 0
  %is_centred = icmp ne i64 %centred, 0
  br label %begin_group
begin_group:
  %group = phi i64 [0, %entry], [%next_group, %end_group]
  %before = phi i64 [0, %entry], [%found, %end_group]
  %image = udiv i64 %group, %classes
  %class = urem i64 %group, %classes
  %first_box = mul i64 %image, %count
  %first_score = mul i64 %group, %count
  %own_scores = getelementptr float, ptr %scores, i64 %first_score
  %candidates = call i64 @collect(ptr %own_scores, i64 %count, float %floor, i1 %takes_all, ptr %heap)
  call void @heapify(ptr %heap, i64 %candidates)
  br label %check
check:
  %waiting = phi i64 [%candidates, %begin_group], [%left, %take], [%left, %keep]
  %kept = phi i64 [0, %begin_group], [%kept, %take], [%more, %keep]
  %found = add i64 %before, %kept
  %is_empty = icmp eq i64 %waiting, 0
  %is_full = icmp eq i64 %kept, %limit
  %is_over = or i1 %is_empty, %is_full
  br i1 %is_over, label %end_group, label %take
take:
  %left = sub i64 %waiting, 1
  %best = call i64 @pop(ptr %heap, i64 %left)
  %number = and i64 %best, 4294967295
  %place = add i64 %first_box, %number
  %given_at = getelementptr [4 x float], ptr %boxes, i64 %place
  %box = call <8 x float> @column(ptr %given_at, i1 %is_centred)
  %is_suppressed = call i1 @overlaps(<8 x float> %box, ptr %table, i64 %pitch, i64 %kept, float %allowed)
  br i1 %is_suppressed, label %check, label %keep
keep:
  call void @append(<8 x float> %box, ptr %table, i64 %pitch, i64 %kept)
  %more = add i64 %kept, 1
  %image_at = getelementptr [3 x i64], ptr %result, i64 %found, i64 0
  %class_at = getelementptr [3 x i64], ptr %result, i64 %found, i64 1
  %number_at = getelementptr [3 x i64], ptr %result, i64 %found, i64 2
  store i64 %image, ptr %image_at
  store i64 %class, ptr %class_at
  store i64 %number, ptr %number_at
  br label %check
end_group:
  %next_group = add i64 %group, 1
  %is_last = icmp eq i64 %next_group, %groups
  br i1 %is_last, label %done, label %begin_group
done:
  ret i64 %found
}

; Lists the scores above the floor, and returns how many there are. It skips 16 at a time where none is.
define internal i64 @collect(ptr %scores, i64 %count, float %floor, i1 %takes_all, ptr %heap) nounwind {
entry:
  %one_floor = insertelement <16 x float> poison, float %floor, i32 0
  %floors = shufflevector <16 x float> %one_floor, <16 x float> poison, <16 x i32> zeroinitializer
  br label %check
check:
  %start = phi i64 [0, %entry], [%end, %glance], [%end, %score]
  %before = phi i64 [0, %entry], [%before, %glance], [%after, %score]
  %whole = add i64 %start, 16
  %is_short = icmp ugt i64 %whole, %count
  %end = select i1 %is_short, i64 %count, i64 %whole
  %is_over = icmp eq i64 %start, %count
  br i1 %is_over, label %done, label %choose
choose:
  %reads_each = or i1 %is_short, %takes_all
  br i1 %reads_each, label %score, label %glance
glance:
  %stretch_at = getelementptr float, ptr %scores, i64 %start
  %stretch = load <16 x float>, ptr %stretch_at, align 1
  %above = fcmp ogt <16 x float> %stretch, %floors
  %has_any = call i1 @llvm.vector.reduce.or.v16i1(<16 x i1> %above)
  br i1 %has_any, label %score, label %check
score:
  %number = phi i64 [%start, %choose], [%start, %glance], [%next, %score]
  %listed = phi i64 [%before, %choose], [%before, %glance], [%after, %score]
  %value_at = getelementptr float, ptr %scores, i64 %number
  %value = load float, ptr %value_at, align 1
  ; Subtracting from 0 leaves no negative zero, and NaN ranks last.
  %negated = fsub float 0.0, %value
  %is_finite = fcmp olt float %negated, 0x7FF0000000000000
  %ranked = select i1 %is_finite, float %negated, float 0x7FF0000000000000
  %bits = bitcast float %ranked to i32
  %sign = ashr i32 %bits, 31
  %flip = lshr i32 %sign, 1
  %rank = xor i32 %bits, %flip
  %wide = zext i32 %rank to i64
  %high = shl i64 %wide, 32
  %candidate = or i64 %high, %number
  %slot = getelementptr i64, ptr %heap, i64 %listed
  store i64 %candidate, ptr %slot
  %is_above = fcmp ogt float %value, %floor
  %passes = or i1 %is_above, %takes_all
  %step = zext i1 %passes to i64
  %after = add i64 %listed, %step
  %next = add i64 %number, 1
  %is_last = icmp eq i64 %next, %end
  br i1 %is_last, label %check, label %score
done:
  ret i64 %before
}

; The slot after a heap holds the greatest int64, so that every parent has two children.
define internal void @heapify(ptr %heap, i64 %size) nounwind {
entry:
  %end = getelementptr i64, ptr %heap, i64 %size
  store i64 9223372036854775807, ptr %end
  %parents = lshr i64 %size, 1
  br label %check
check:
  %remaining = phi i64 [%parents, %entry], [%parent, %sink]
  %is_over = icmp eq i64 %remaining, 0
  br i1 %is_over, label %done, label %sink
sink:
  %parent = sub i64 %remaining, 1
  %parent_at = getelementptr i64, ptr %heap, i64 %parent
  %candidate = load i64, ptr %parent_at
  call void @sift_down(ptr %heap, i64 %size, i64 %parent, i64 %candidate)
  br label %check
done:
  ret void
}

; Takes the least candidate, and leaves %size others.
define internal i64 @pop(ptr %heap, i64 %size) nounwind {
  %least = load i64, ptr %heap
  %end = getelementptr i64, ptr %heap, i64 %size
  %last = load i64, ptr %end
  store i64 9223372036854775807, ptr %end
  call void @sift_down(ptr %heap, i64 %size, i64 0, i64 %last)
  ret i64 %least
}

define internal void @sift_down(ptr %heap, i64 %size, i64 %start, i64 %candidate) nounwind {
entry:
  br label %check
check:
  %hole = phi i64 [%start, %entry], [%child, %descend]
  %hole_at = getelementptr i64, ptr %heap, i64 %hole
  %twice = shl i64 %hole, 1
  %first_child = add i64 %twice, 1
  %is_leaf = icmp uge i64 %first_child, %size
  br i1 %is_leaf, label %done, label %descend
descend:
  %first_at = getelementptr i64, ptr %heap, i64 %first_child
  %second_at = getelementptr i64, ptr %first_at, i64 1
  %first = load i64, ptr %first_at
  %second = load i64, ptr %second_at
  %is_second = icmp slt i64 %second, %first
  ; The branch that LLVM would otherwise make of this is mispredicted half of the time.
  %lesser = select i1 %is_second, i64 %second, i64 %first, !unpredictable !{}
  %step = zext i1 %is_second to i64
  %child = add i64 %first_child, %step
  store i64 %lesser, ptr %hole_at
  %sinks = icmp slt i64 %lesser, %candidate
  br i1 %sinks, label %check, label %done
done:
  store i64 %candidate, ptr %hole_at
  ret void
}

; A box as the table holds it, in the first five lanes. A NaN in it makes its area NaN, so that it overlaps nothing.
define internal <8 x float> @column(ptr %given_at, i1 %is_centred) nounwind {
  %second_at = getelementptr float, ptr %given_at, i64 2
  %first = load <2 x float>, ptr %given_at, align 1
  %second = load <2 x float>, ptr %second_at, align 1
  %half = fmul <2 x float> %second, splat (float 0.5)
  %before = fsub <2 x float> %first, %half
  %after = fadd <2 x float> %first, %half
  %corner = select i1 %is_centred, <2 x float> %before, <2 x float> %first
  %opposite = select i1 %is_centred, <2 x float> %after, <2 x float> %second
  %is_ordered = fcmp olt <2 x float> %corner, %opposite
  %low = select <2 x i1> %is_ordered, <2 x float> %corner, <2 x float> %opposite
  %high = select <2 x i1> %is_ordered, <2 x float> %opposite, <2 x float> %corner
  %sides = fsub <2 x float> %high, %low
  %height = extractelement <2 x float> %sides, i32 0
  %width = extractelement <2 x float> %sides, i32 1
  %area = fmul float %height, %width
  %edges = shufflevector <2 x float> %low, <2 x float> %high,
                         <8 x i32> <i32 0, i32 1, i32 2, i32 3, i32 0, i32 0, i32 0, i32 0>
  %box = insertelement <8 x float> %edges, float %area, i32 4
  ret <8 x float> %box
}

; It is written eight times over, so that a vector which reaches past the last box holds only that box again.
define internal void @append(<8 x float> %box, ptr %table, i64 %pitch, i64 %kept) nounwind {
entry:
  br label %write
write:
  %row = phi i64 [0, %entry], [%next, %write]
  %value = extractelement <8 x float> %box, i64 %row
  %one = insertelement <8 x float> poison, float %value, i32 0
  %copies = shufflevector <8 x float> %one, <8 x float> poison, <8 x i32> zeroinitializer
  %start = mul i64 %row, %pitch
  %place = add i64 %start, %kept
  %at = getelementptr float, ptr %table, i64 %place
  store <8 x float> %copies, ptr %at, align 4
  %next = add i64 %row, 1
  %is_last = icmp eq i64 %next, 5
  br i1 %is_last, label %done, label %write
done:
  ret void
}

; Whether a box's intersection over union with any that was kept is more than is allowed.
define internal i1 @overlaps(<8 x float> %box, ptr %table, i64 %pitch, i64 %kept, float %allowed) nounwind {
entry:
  %one_bound = insertelement <8 x float> poison, float %allowed, i32 0
  %bound = shufflevector <8 x float> %one_bound, <8 x float> poison, <8 x i32> zeroinitializer
  %top = shufflevector <8 x float> %box, <8 x float> poison, <8 x i32> splat (i32 0)
  %left = shufflevector <8 x float> %box, <8 x float> poison, <8 x i32> splat (i32 1)
  %bottom = shufflevector <8 x float> %box, <8 x float> poison, <8 x i32> splat (i32 2)
  %right = shufflevector <8 x float> %box, <8 x float> poison, <8 x i32> splat (i32 3)
  %area = shufflevector <8 x float> %box, <8 x float> poison, <8 x i32> splat (i32 4)
  br label %check
check:
  %first = phi i64 [0, %entry], [%next, %compare]
  %is_over = icmp uge i64 %first, %kept
  br i1 %is_over, label %none, label %compare
compare:
  %tops_at = getelementptr float, ptr %table, i64 %first
  %lefts_at = getelementptr float, ptr %tops_at, i64 %pitch
  %bottoms_at = getelementptr float, ptr %lefts_at, i64 %pitch
  %rights_at = getelementptr float, ptr %bottoms_at, i64 %pitch
  %areas_at = getelementptr float, ptr %rights_at, i64 %pitch
  %tops = load <8 x float>, ptr %tops_at, align 4
  %lefts = load <8 x float>, ptr %lefts_at, align 4
  %bottoms = load <8 x float>, ptr %bottoms_at, align 4
  %rights = load <8 x float>, ptr %rights_at, align 4
  %areas = load <8 x float>, ptr %areas_at, align 4
  %top_is_inner = fcmp ogt <8 x float> %top, %tops
  %left_is_inner = fcmp ogt <8 x float> %left, %lefts
  %bottom_is_inner = fcmp olt <8 x float> %bottom, %bottoms
  %right_is_inner = fcmp olt <8 x float> %right, %rights
  %inner_top = select <8 x i1> %top_is_inner, <8 x float> %top, <8 x float> %tops
  %inner_left = select <8 x i1> %left_is_inner, <8 x float> %left, <8 x float> %lefts
  %inner_bottom = select <8 x i1> %bottom_is_inner, <8 x float> %bottom, <8 x float> %bottoms
  %inner_right = select <8 x i1> %right_is_inner, <8 x float> %right, <8 x float> %rights
  %height = fsub <8 x float> %inner_bottom, %inner_top
  %width = fsub <8 x float> %inner_right, %inner_left
  %shared = fmul <8 x float> %height, %width
  %both = fadd <8 x float> %area, %areas
  %union = fsub <8 x float> %both, %shared
  %ratio = fdiv <8 x float> %shared, %union
  ; If only the height is negative, so is the ratio.
  %has_width = fcmp ogt <8 x float> %width, zeroinitializer
  %exceeds = fcmp ogt <8 x float> %ratio, %bound
  %hits = and <8 x i1> %has_width, %exceeds
  %has_hit = call i1 @llvm.vector.reduce.or.v8i1(<8 x i1> %hits)
  %next = add i64 %first, 8
  br i1 %has_hit, label %some, label %check
some:
  ret i1 true
none:
  ret i1 false
}

declare i1 @llvm.vector.reduce.or.v8i1(<8 x i1>)
declare i1 @llvm.vector.reduce.or.v16i1(<16 x i1>)
