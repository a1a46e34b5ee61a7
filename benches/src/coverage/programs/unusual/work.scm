;;; Two seconds in Guile's JIT code, its library and its garbage collector.
(define (fibonacci n)
  (if (< n 2) n (+ (fibonacci (- n 1)) (fibonacci (- n 2)))))

(while (< (get-internal-run-time) (* 2 internal-time-units-per-second))
  (sort (map (lambda (i) (number->string (modulo (* i 31) 9973))) (iota 20000))
        (lambda (a b) (string<? a b)))
  (fibonacci 24))
