;;; Two seconds of SBCL's compiler, hash tables, bignums and garbage collector.
(defun fibonacci (n)
  (if (< n 2) n (+ (fibonacci (- n 1)) (fibonacci (- n 2)))))

(loop while (< (get-internal-run-time) (* 2 internal-time-units-per-second))
      do (let ((counts (make-hash-table :test 'equal)))
           (dotimes (i 20000)
             (incf (gethash (format nil "~d" (mod (* i 31) 9973)) counts 0)))
           (compile nil '(lambda (list) (sort (mapcar #'1+ list) #'<)))
           (isqrt (expt 3 5000))
           (fibonacci 27)))
